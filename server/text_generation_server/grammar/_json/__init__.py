"""JSON Schema: read into formulas, solved into shapes, and written out as the IR."""

from .builder import IRBuilder
from .lowering import lower_schema

__all__ = ["IRBuilder", "lower_schema"]
