"""What the plugin and a processor tell each other about a request. It imports no grammar code, as vLLM
loads the plugin in every process, whether or not grammars are used.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

SALT_KEY = "grammar_salt"  # in `extra_args`, for the worker


@dataclass
class Admission:
    salt: str
    is_checked: bool = False  # by a processor of ours


ADMISSION: ContextVar[Admission | None] = ContextVar("admission", default=None)


def grammar_of(params: Any) -> object:
    """None for a plain request, or one for pooling."""
    return (getattr(params, "extra_args", None) or {}).get("grammar")
