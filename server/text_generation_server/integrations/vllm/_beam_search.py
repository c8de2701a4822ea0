"""vLLM's beam search drops a request's grammar before a processor could see it, so the two are refused."""

import logging
from functools import cache, wraps
from importlib import import_module
from typing import Any

from vllm.exceptions import VLLMValidationError

logger = logging.getLogger(__name__)

_REQUESTS = {
    "openai.completion": "CompletionRequest",
    "openai.chat_completion": "ChatCompletionRequest",
    "speech_to_text.transcription": "TranscriptionRequest",
    "speech_to_text.translation": "TranslationRequest",
}


@cache
def guard_beam_search() -> None:
    """vLLM calls this as a plugin. Importing a processor does too, in case VLLM_PLUGINS leaves that out."""
    for package, name in _REQUESTS.items():
        try:
            _guard(getattr(import_module(f"vllm.entrypoints.{package}.protocol"), name))
        except (ImportError, AttributeError) as error:  # an unknown release must still start
            logger.warning("Beam search may drop the grammar of a %s; add RefuseBeamSearch (%s)", name, error)


def _guard(request_type: Any) -> None:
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
