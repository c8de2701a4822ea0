"""Finds what makes a schema unsatisfiable: the innermost required value that nothing fits."""

import json
from collections.abc import Callable, Iterator

from .algebra import Algebra
from .document import SchemaLocation
from .formulas import FALSE, Node, Op
from .reader import KEYWORDS, SchemaReader
from .shapes import OBJECT, Array, Object

_MAX_PATH = 200  # characters that are shown, from its end
_MAX_VALUE = 40  # characters up to which a keyword's value is shown
_MAX_PLACES = 3


def explain(root: Node, algebra: Algebra, reader: SchemaReader, has_value: Callable[[Node], bool]) -> str:
    node, seen, steps = root, set(), []
    while node not in seen:
        seen.add(node)
        step, inner = next((each for each in _demands(node, algebra) if not has_value(each[1])), ("", None))
        if inner is None:
            break
        node = inner
        steps.append(step)
    path = "".join(steps).removeprefix(".")[-_MAX_PATH:].encode(errors="backslashreplace").decode()
    if inner is not None:
        return f'its "$ref" recursion through `{path}` never ends; make that part optional'
    if node is FALSE and steps:
        return f"`{path}` is required, but it is not allowed or has no value"
    places = " and ".join(map(_keywords, _places(node, reader, steps[-1][1:] if steps else "")))
    is_object = node.op is Op.ALL and any(part.parts == (OBJECT,) for part in node.parts)  # as arguments are
    clash = f"no {'object' if is_object else 'value'} fits {places or 'all of its keywords'}"
    return f"`{path}` is required, but {clash}" if steps else clash


def _demands(node: Node, algebra: Algebra) -> Iterator[tuple[str, Node]]:
    """The members and items that its values must have."""
    for shape in algebra.shapes(node):
        if isinstance(shape, Object):
            for name in shape.required:
                yield f".{name}", algebra.value(shape, name, surely=False)
        elif isinstance(shape, Array):
            for index in range(min(shape.least, len(shape.prefix) + 1)):
                yield f"[{index}]", shape.item(index)


def _places(node: Node, reader: SchemaReader, name: str) -> list[SchemaLocation]:
    """Equal subschemas share a node, so one of the property's own name is preferred."""

    def place(part: Node) -> list[SchemaLocation]:
        found = reader.locations_of(part.parts[0] if part.op is Op.LINK else part)
        return [each for each in found if each.pointer.endswith(f"/{name}")][:1] or found[:1]

    merged = node.parts[:_MAX_PLACES] if node.op is Op.ALL else ()  # as by an `allOf` further out
    return place(node) or [each for part in merged for each in place(part)]


def _keywords(location: SchemaLocation) -> str:
    shown = []
    for keyword in filter(KEYWORDS.__contains__, location.value):
        value = json.dumps(location.value[keyword])
        shown.append(f'"{keyword}": {value if len(value) <= _MAX_VALUE else "..."}')
    return f"{{{', '.join(shown)}}} at {location.where()}"
