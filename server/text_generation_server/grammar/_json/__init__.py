"""JSON Schema: read into formulas, solved into shapes, and written out as a layout."""

from .builder import Builder
from .lowering import lower_schema

__all__ = ["Builder", "lower_schema"]
