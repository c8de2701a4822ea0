"""How large a grammar may be."""

from typing import NamedTuple


class SizeLimits(NamedTuple):
    """The launcher has a flag for each, `--max-` and then its name."""

    schema_bytes: int = 4 * 2**20  # of all tools together
    regex_bytes: int = 256 * 2**10
    ebnf_bytes: int = 2**20
    choice_bytes: int = 8 * 2**20
    schema_depth: int = 128  # subschemas, or levels of a constant, inside each other
    schema_properties: int = 50_000  # of one object
    enum_values: int = 100_000


DEFAULT_SIZES = SizeLimits()
