"""The vocabulary of the model that vLLM serves."""

from typing import Any

from vllm.config import ModelConfig

from text_generation_server.grammar import Vocabulary


def model_vocabulary(model: ModelConfig, tokenizer: Any, size: int) -> Vocabulary:
    """Its EOS tokens are those at which vLLM stops: the tokenizer's and the generation config's."""
    if tokenizer is None:
        raise ValueError("grammars need the tokenizer: leave out skip_tokenizer_init")
    listed = model.try_get_generation_config().get("eos_token_id")
    eos = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return Vocabulary.from_tokenizer(
        tokenizer, eos_token_ids=[token for token in eos if token is not None], size=size
    )
