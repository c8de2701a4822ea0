"""What is worked out once about a grammar in order to find the end of a text."""

from dataclasses import dataclass

from ._layout import Layout
from ._tokens import Tokens


@dataclass(frozen=True)
class Outline:
    """Plain data, which can be pickled."""

    layout: Layout


def outline_of(layout: Layout, tokens: Tokens) -> Outline:
    return Outline(layout)
