"""Checks a schema's keywords, and reads them into a formula. Unknown ones are annotations."""

from collections.abc import Callable, Iterator
from typing import Any

from .._errors import GrammarError, brief
from .._regex.lowering import range_budget
from .._size_limits import Sizes
from .document import REFERENCES, Document, Place
from .formats import format_pattern
from .formulas import FALSE, TRUE, Formulas, Node, Op
from .keyword_values import (
    TYPES,
    check_entries,
    expect,
    keyword_error,
    read_names,
    read_number,
    read_range,
    read_sizes,
    read_types,
)
from .patterns import Pattern, read_pattern
from .shapes import (
    EVERYTHING,
    Array,
    Clause,
    Count,
    Members,
    Number,
    Object,
    Shape,
    String,
    Word,
    check_comparable,
)
from .unevaluated import Unevaluated

_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# Keys are ordered by where these stand among a schema's own "properties". The conditions come last.
_APPLICATORS = frozenset({*REFERENCES, "allOf", "anyOf", "oneOf", "const", "enum"})
_CONDITIONS = frozenset({*_DEPENDENCIES, "not", "if"})
_UNEVALUATED = frozenset({"unevaluatedItems", "unevaluatedProperties"})
_KINDS: dict[str, type] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), Number),
    **dict.fromkeys(("minLength", "maxLength", "pattern", "format"), String),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems", "contains", "uniqueItems"), Array),
    **dict.fromkeys(("properties", "required", "additionalProperties", "patternProperties"), Object),
    **dict.fromkeys(("propertyNames", "minProperties", "maxProperties"), Object),
}
KEYWORDS = frozenset({"type", *_KINDS, *_APPLICATORS, *_CONDITIONS, *_UNEVALUATED})
_COMBINING = _APPLICATORS | _CONDITIONS | _UNEVALUATED
_BESIDE_TYPE = KEYWORDS - {"type"} | {"nullable"}
_COSTLY = ("multipleOf", "pattern", "patternProperties", "contains")  # may have to be named in a refusal
# The first draft with each keyword that draft 4 lacks. Its exclusive bounds are flags, not numbers.
_SINCE = {
    **dict.fromkeys(("const", "contains", "propertyNames", "exclusiveMinimum", "exclusiveMaximum"), 6),
    "if": 7,
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("$recursiveRef", *_UNEVALUATED), 2019),
    **dict.fromkeys(("$dynamicRef", "prefixItems"), 2020),
}


class Reader:
    def __init__(self, document: Document, formulas: Formulas, sizes: Sizes, mark_open: bool) -> None:
        """With `mark_open`, `"additionalProperties": true` leaves a rule, which tells it from silence."""
        self._mark_open = mark_open
        self._sizes = sizes
        self.document = document
        self.formulas = formulas
        self._ranges = range_budget()
        self._patterns: dict[str, Pattern] = {}
        self._read: dict[str, Node] = {}
        self._links: dict[str, Node] = {}
        self._references: dict[tuple[str, str, str], Place] = {}
        self._unread: list[tuple[Node, Callable[[], Node]]] = []
        self._depth = 0
        self._ignore_later = False  # whether keywords from after a schema's draft are passed over
        self._reversed: list[Place] = []  # where enforcing one keyword more can let more values pass
        self._later_keyword = ""
        self.caveat = ""  # for a refusal, if the schema had to be read twice
        self._bare_types = {name: formulas.node(Op.SHAPES, (shape,)) for name, shape in TYPES.items()}

    def read(self) -> Node:
        """What is valid with every keyword, and also for a validator that knows only those of the draft."""
        root = self._read_from([self.document.root])
        if not self._later_keyword:
            return root
        self._later_keyword = ""  # elsewhere than in these subschemas, one only narrows the answers
        self._read_from(self._reversed.copy())
        if not self._later_keyword:
            return root
        self.caveat = (
            f"{self._later_keyword}, so an answer must be valid both with and without it; "
            'name a later draft in "$schema"'
        )
        self._ignore_later = True
        return self.formulas.all([root, self._read_from([self.document.root])])

    def visible(self, place: Place) -> Place:
        """A schema object with the keywords that count in this reading."""
        if place.draft >= 2020 or (place.draft <= 7 and "$ref" in place.value):
            return place
        later = [
            keyword
            for keyword, value in place.value.items()
            if _SINCE.get(keyword, 0) > place.draft
            and not (keyword.startswith("exclusive") and isinstance(value, bool))
        ]
        if later and not self._later_keyword:
            self._later_keyword = f"{place.where(later[0])} is not in draft {place.draft}"
        if later and self._ignore_later:
            return place._replace(value={k: v for k, v in place.value.items() if k not in later})
        return place

    def _read_from(self, places: list[Place]) -> Node:
        """Reads afresh these schemas, and all that they refer to."""
        self._read.clear()
        self._links.clear()
        nodes = [self.schema(place) for place in places]
        while self._unread:
            link, read = self._unread.pop()
            link.parts = (read(),)
        return self.formulas.all(nodes)

    def schema(self, place: Place) -> Node:
        if not isinstance(place.value, dict):
            if isinstance(place.value, bool):
                return TRUE if place.value else FALSE
            raise GrammarError(
                f"the schema at {place.where()} must be an object or a boolean, not {brief(place.value)}"
            )
        if (node := self._read.get(place.pointer)) is None:
            self._descend(place)
            node = self._read[place.pointer] = self._keywords(self.visible(place))
            self._depth -= 1
        return node

    def child(self, place: Place, key: str | int) -> Node:
        schema = place.value[key]
        if isinstance(schema, dict) and _BESIDE_TYPE.isdisjoint(schema):
            # Most subschemas are a bare type, for which no place needs working out.
            if isinstance(name := schema.get("type"), str) and name in self._bare_types:
                return self._bare_types[name]
        elif isinstance(schema, bool):
            return TRUE if schema else FALSE
        return self.schema(self.document.child(place, key))

    def places(self, place: Place, keyword: str, kind: type) -> Iterator[Place]:
        """The entries of a keyword whose value is a list or a dict."""
        value, holder = expect(place, keyword, kind), self.document.child(place, keyword)
        return (self.document.child(holder, key) for key in (value if kind is dict else range(len(value))))

    def target(self, place: Place, keyword: str) -> Place:
        key = keyword, expect(place, keyword, str), place.base
        if key not in self._references:
            resolve = self.document.resolve if keyword == "$ref" else self.document.resolve_dynamic
            try:
                self._references[key] = resolve(key[1], place)
            except GrammarError as error:
                raise keyword_error(place, keyword, str(error)) from None
        return self._references[key]

    def pattern(self, source: str, place: Place, keyword: str) -> Pattern:
        if source not in self._patterns:
            try:
                self._patterns[source] = read_pattern(source, self._ranges)
            except GrammarError as error:
                raise keyword_error(place, keyword, str(error)) from None
        return self._patterns[source]

    def only(self, shape: Shape) -> Node:
        """A formula that restricts the values of one type, and allows all others."""
        return self.formulas.node(
            Op.SHAPES, tuple(shape if type(s) is type(shape) else s for s in EVERYTHING)
        )

    def having(self, key: str) -> Node:
        return self.formulas.node(Op.SHAPES, (Object(required=(key,)),))

    def _descend(self, place: Place) -> None:
        self._depth += 1
        if self._depth > (limit := self._sizes.schema_depth):
            raise GrammarError(
                f'the schema at {place.where()} is nested over {limit} deep (--max-schema-depth); use "$ref"'
            )

    def _keywords(self, place: Place) -> Node:
        keywords = [keyword for keyword in place.value if keyword in KEYWORDS]
        if "$ref" in keywords and place.draft <= 7:
            keywords = ["$ref"]  # these drafts say that the others are ignored
        if self.document.root.draft < 2020:
            self._reversed += self._reversed_by(place, keywords)
        own = self._shapes(place, keywords)
        for keyword in _COSTLY:
            if keyword in keywords:
                self._noted(own, place, keyword)
        if _COMBINING.isdisjoint(keywords):
            return own
        if own is self._bare_types["string"] and keywords in (["type", "enum"], ["enum", "type"]):
            listed = self._applicator(place, "enum")
            return self.formulas.node(Op.SHAPES, tuple([s for s in listed.parts if isinstance(s, String)]))
        anchor = "properties" if "properties" in keywords else "required"
        parts = [] if anchor in keywords else [own]
        for keyword in keywords:
            if keyword in _APPLICATORS:
                parts.append(self._noted(self._applicator(place, keyword), place, keyword))
            elif keyword == anchor:
                parts.append(own)
        for keyword in keywords:
            if keyword in _CONDITIONS:
                parts.append(self._noted(self._condition(place, keyword), place, keyword))
        for keyword in keywords:
            if keyword in _UNEVALUATED:
                # It looks through references, and so perhaps at this very schema.
                parts.append(self._later(Unevaluated(self, place, keyword).formula))
        return self.formulas.all(parts)

    def _reversed_by(self, place: Place, keywords: list[str]) -> Iterator[Place]:
        for keyword in keywords:
            if keyword in ("not", "if") or (keyword == "contains" and "maxContains" in place.value):
                yield self.document.child(place, keyword)
            elif keyword == "oneOf":
                yield from self.places(place, keyword, list)
            elif keyword in _UNEVALUATED and place.draft >= 2019:
                yield place

    def _later(self, read: Callable[[], Node]) -> Node:
        self._unread.append((Node(Op.LINK, ()), read))
        return self._unread[-1][0]

    def _noted(self, node: Node, place: Place, keyword: str) -> Node:
        if keyword not in ("enum", "const"):
            for part in node.parts if node.op is Op.ALL else (node,):
                if part not in self.formulas.origins and (keyword != "allOf" or part.op is not Op.SHAPES):
                    self.formulas.origins[part] = place.where(keyword)
        return node

    def _applicator(self, place: Place, keyword: str) -> Node:
        if keyword in REFERENCES:
            target = self.target(place, keyword)
            if target.pointer not in self._links:
                self._links[target.pointer] = self._later(lambda: self.schema(target))
            return self._links[target.pointer]
        if keyword == "const":
            return self._constants([place.value[keyword]], place, keyword)
        if keyword == "enum":
            check_entries(place, keyword, list, self._sizes.enum_values, "--max-enum-values")
            return self._constants(place.value[keyword], place, keyword)
        options = [self.schema(option) for option in self.places(place, keyword, list)]
        if not options:
            raise keyword_error(place, keyword, "must not be empty")
        if keyword == "oneOf" and len(options) > 1:
            return self.formulas.node(Op.ONE, tuple(options))
        return self.formulas.all(options) if keyword == "allOf" else self.formulas.any(options)

    def _condition(self, place: Place, keyword: str) -> Node:
        if keyword == "not":
            return self.formulas.negation(self.child(place, keyword))
        if keyword == "if":
            then, otherwise = (self.child(place, k) if k in place.value else TRUE for k in ("then", "else"))
            return self._choice(self.child(place, keyword), then, otherwise)
        parts, clauses = [], []
        for entry, key in zip(self.places(place, keyword, dict), place.value[keyword], strict=True):
            if keyword == "dependentRequired" or (
                keyword == "dependencies" and isinstance(entry.value, list)
            ):
                clauses += [
                    Clause((key,), ((name, TRUE),)) for name in read_names(entry.value, place, keyword)
                ]
            else:
                parts.append(self._choice(self.having(key), self.schema(entry), TRUE))
        return self.formulas.all([self.only(Object(clauses=tuple(clauses))), *parts])

    def _choice(self, test: Node, then: Node, otherwise: Node) -> Node:
        if then is otherwise:
            return then
        logic = self.formulas
        return logic.any([logic.all([test, then]), logic.all([logic.negation(test), otherwise])])

    def _constants(self, values: list[Any], place: Place, keyword: str) -> Node:
        self._descend(place)
        shapes: list[Shape] = []
        words, numbers, strings = [], [], []
        for value in values:
            if isinstance(value, str):
                strings.append(value)
            elif value is None or isinstance(value, bool):
                words.append("null" if value is None else "true" if value else "false")
            elif isinstance(value, list):
                items = tuple([self._constants([item], place, keyword) for item in value])
                shapes.append(Array(items, FALSE, len(items), len(items)))
            elif isinstance(value, dict):
                members = Members({key: self._constants([v], place, keyword) for key, v in value.items()})
                shapes.append(Object(members, tuple(value), ((String(other_than=frozenset(value)), FALSE),)))
            else:
                numbers.append(read_number(value, place, keyword))
        self._depth -= 1
        check_comparable(numbers)
        scalars = Word(frozenset(words)), Number(frozenset(numbers)), String(frozenset(strings))
        return self.formulas.node(Op.SHAPES, (*(shape for shape in scalars if shape.among), *shapes))

    def _shapes(self, place: Place, keywords: list[str]) -> Node:
        kinds = {_KINDS[keyword] for keyword in keywords if keyword in _KINDS}
        if not kinds and "type" not in keywords:
            return TRUE
        shapes = read_types(place)
        # Keywords for a type that is not allowed are still checked.
        for kind, read in (
            (Number, read_range),
            (String, self._string),
            (Array, self._array),
            (Object, self._object),
        ):
            if kind in kinds:
                shape = read(place)
                if isinstance(shape, Number) and TYPES["integer"] in shapes:
                    shape = shape._replace(integer=True)
                shapes = tuple([shape if type(each) is kind else each for each in shapes])
        return self.formulas.node(Op.SHAPES, shapes)

    def _string(self, place: Place) -> Shape:
        patterns = []
        if "format" in place.value and (known := format_pattern(expect(place, "format", str))):
            patterns.append(known)
        if "pattern" in place.value:
            patterns.append(self.pattern(expect(place, "pattern", str), place, "pattern"))
        least, most = read_sizes(place, "minLength", "maxLength")
        return String(least=least, most=most, patterns=tuple(patterns))

    def positions(self, place: Place) -> tuple[str, str]:
        """The keywords for an array's first items, and for the rest."""
        listed = isinstance(place.value.get("items"), list)
        if "prefixItems" in place.value and "items" in place.value and (listed or place.draft < 2020):
            raise keyword_error(
                place, "prefixItems", 'give positions here (draft 2020-12) or in "items", not both'
            )
        return ("items", "additionalItems") if listed else ("prefixItems", "items")

    def _array(self, place: Place) -> Shape:
        schema = place.value
        first, others = self.positions(place)
        prefix = tuple(map(self.schema, self.places(place, first, list))) if first in schema else ()
        rest = self.child(place, others) if others in schema else TRUE
        counts: tuple[Count, ...] = ()
        if "contains" in schema:
            least, most = read_sizes(place, "minContains", "maxContains")
            if "minContains" not in schema or place.draft <= 7:  # these drafts always ask for one
                least = max(least, 1)
            counts = (Count(0, self.child(place, "contains"), least, most),)
        unique = "uniqueItems" in schema and expect(place, "uniqueItems", bool)
        least, most = read_sizes(place, "minItems", "maxItems")
        return Array(prefix, rest, least, most, counts, place.where("uniqueItems") if unique else "")

    def _object(self, place: Place) -> Shape:
        schema = place.value
        properties = Members()
        if "properties" in schema:
            holder = self.document.child(place, "properties")
            check_entries(place, "properties", dict, self._sizes.schema_properties, "--max-schema-properties")
            for name in expect(place, "properties", dict):
                properties[name] = self.child(holder, name)
        rules: list[tuple[String, Node]] = []
        patterns = []
        if "patternProperties" in schema:
            entries = self.places(place, "patternProperties", dict)
            for entry, source in zip(entries, schema["patternProperties"], strict=True):
                patterns.append(self.pattern(source, place, "patternProperties"))
                rules.append((String(patterns=(patterns[-1],)), self.schema(entry)))
        if "additionalProperties" in schema:
            others = String(other_than=frozenset(properties), misses=tuple(patterns))
            rules.append((others, self.child(place, "additionalProperties")))
        return Object(
            properties,
            read_names(schema["required"], place, "required") if "required" in schema else (),
            tuple([rule for rule in rules if self._mark_open or rule[1] is not TRUE]),
            self.child(place, "propertyNames") if "propertyNames" in schema else TRUE,
            *read_sizes(place, "minProperties", "maxProperties"),
        )
