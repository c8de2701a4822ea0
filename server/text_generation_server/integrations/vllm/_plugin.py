"""Guards in vLLM's front end, for what a logits processor is never shown."""

import logging
from functools import cache, wraps
from importlib import import_module
from typing import Any

from vllm import envs
from vllm.exceptions import VLLMValidationError

from ._admission import ADMISSION, SALT_KEY, Admission, grammar_of

logger = logging.getLogger(__name__)

_NAME = "text_generation_server"  # of the entry point
_REQUESTS = {
    "openai.completion": "CompletionRequest",
    "openai.chat_completion": "ChatCompletionRequest",
    "speech_to_text.transcription": "TranscriptionRequest",
    "speech_to_text.translation": "TranslationRequest",
}


@cache
def install_guards() -> None:
    """vLLM calls this as a plugin. Importing a processor does too, in case VLLM_PLUGINS leaves that out."""
    for package, name in _REQUESTS.items():
        try:
            _guard_beam_search(getattr(import_module(f"vllm.entrypoints.{package}.protocol"), name))
        except (ImportError, AttributeError) as error:  # an unknown release must still start
            logger.warning("Beam search may drop the grammar of a %s; add RefuseBeamSearch (%s)", name, error)
    try:
        _guard_admission(import_module("vllm.v1.engine.input_processor").InputProcessor)
    except (ImportError, AttributeError) as error:
        logger.warning("Grammars need --logits-processors, and are cached without their salt (%s)", error)


def require_plugin() -> None:
    """For V1, whose front end imports a processor only when the first request has passed the guards."""
    if envs.VLLM_PLUGINS is not None and _NAME not in envs.VLLM_PLUGINS:
        raise ValueError(f"add {_NAME} to VLLM_PLUGINS, or beam search would drop a request's grammar")


def _guard_beam_search(request_type: Any) -> None:
    """Beam search drops a request's grammar, so the two are refused."""
    convert = request_type.to_beam_search_params

    @wraps(convert)
    def guarded(request: Any, *args: Any, **kwargs: Any) -> Any:
        params = convert(request, *args, **kwargs)
        structured = hasattr(request, "extract_structured_outputs") and request.extract_structured_outputs()
        if "grammar" in (request.vllm_xargs or {}) or (structured and params.structured_outputs is None):
            raise VLLMValidationError(
                "a grammar can't be combined with use_beam_search; leave one of them out",
                parameter="use_beam_search",
            )
        return params

    request_type.to_beam_search_params = guarded


def _guard_admission(processor_type: Any) -> None:
    """Refuses a grammar that no processor has looked at, and hands the prompt's `cache_salt` on."""
    process = processor_type.process_inputs

    @wraps(process)
    def guarded(self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        if grammar_of(params) is None:
            return process(self, request_id, prompt, params, *args, **kwargs)
        admission = Admission((prompt.get("cache_salt") if isinstance(prompt, dict) else None) or "")
        token = ADMISSION.set(admission)
        try:
            request = process(self, request_id, prompt, params, *args, **kwargs)
        finally:
            ADMISSION.reset(token)
        if not admission.is_checked:
            runner = "v2" if self.vllm_config.use_v2_model_runner else "v1"
            raise VLLMValidationError(
                "nothing would enforce this grammar; start vLLM with --logits-processors "
                f"{__package__}.{runner}:GrammarLogitsProcessor",
                parameter="vllm_xargs",
            )
        own = request.sampling_params  # a copy
        own.extra_args = {**own.extra_args, SALT_KEY: request.cache_salt or ""}
        return request

    processor_type.process_inputs = guarded
