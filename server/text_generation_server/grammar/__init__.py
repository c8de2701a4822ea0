"""Token masks that keep a model's output inside a regex, a JSON Schema or a context-free grammar.

Usable alone: it needs neither torch nor the rest of the server. See docs/integrations.md.
"""

from ._compile import compile_grammar
from ._errors import GrammarError
from ._runtime.matcher import Grammar, Matcher
from ._vocabulary import Vocabulary

__all__ = ["Grammar", "GrammarError", "Matcher", "Vocabulary", "compile_grammar"]
