"""Follows a schema's keywords to its subschemas, references and patterns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from .._errors import GrammarError
from .._regex.lowering import range_budget
from .document import Document, SchemaLocation
from .formulas import Formulas, Node, Op
from .keyword_values import expect, keyword_error
from .patterns import Pattern, read_pattern
from .shapes import EVERYTHING, Object, Shape


class Subschemas(ABC):
    def __init__(self, document: Document, formulas: Formulas) -> None:
        self.document = document
        self.formulas = formulas
        self._ranges = range_budget()
        self._patterns: dict[str, Pattern] = {}
        self._references: dict[tuple[str, str, str], SchemaLocation] = {}

    @abstractmethod
    def schema(self, location: SchemaLocation) -> Node: ...

    @abstractmethod
    def child(self, location: SchemaLocation, key: str | int) -> Node: ...

    @abstractmethod
    def visible(self, location: SchemaLocation) -> SchemaLocation: ...

    def locations(self, location: SchemaLocation, keyword: str, kind: type) -> Iterator[SchemaLocation]:
        """The entries of a keyword whose value is a list or a dict."""
        value, holder = expect(location, keyword, kind), self.document.child(location, keyword)
        return (self.document.child(holder, key) for key in (value if kind is dict else range(len(value))))

    def target(self, location: SchemaLocation, keyword: str) -> SchemaLocation:
        key = keyword, expect(location, keyword, str), location.base
        if key not in self._references:
            resolve = self.document.resolve if keyword == "$ref" else self.document.resolve_dynamic
            try:
                self._references[key] = resolve(key[1], location)
            except GrammarError as error:
                raise keyword_error(location, keyword, str(error)) from None
        return self._references[key]

    def pattern(self, source: str, location: SchemaLocation, keyword: str) -> Pattern:
        if source not in self._patterns:
            try:
                self._patterns[source] = read_pattern(source, self._ranges)
            except GrammarError as error:
                raise keyword_error(location, keyword, str(error)) from None
        return self._patterns[source]

    def only(self, shape: Shape) -> Node:
        """A formula that restricts the values of one type, and allows all others."""
        return self.formulas.node(
            Op.SHAPES, tuple(shape if type(s) is type(shape) else s for s in EVERYTHING)
        )

    def having(self, key: str) -> Node:
        return self.formulas.node(Op.SHAPES, (Object(required=(key,)),))

    def positions(self, location: SchemaLocation) -> tuple[str, str]:
        """The keywords for an array's first items, and for the rest."""
        listed = isinstance(location.value.get("items"), list)
        if (
            "prefixItems" in location.value
            and "items" in location.value
            and (listed or location.draft < 2020)
        ):
            raise keyword_error(
                location, "prefixItems", 'give positions here (draft 2020-12) or in "items", not both'
            )
        return ("items", "additionalItems") if listed else ("prefixItems", "items")
