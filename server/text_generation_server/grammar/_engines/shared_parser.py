"""One of llguidance's parsers for a cursor and its copies, as a parser grows with each token."""

from llguidance import LLMatcher

from .trail import Trail, route

_MOST_SHARED = 64  # tokens to roll back. A cursor that has strayed further gets a parser of its own


class SharedParser:
    """It goes to whichever cursor asks. Errors are left in `matcher`, and its lexer's lock guards it."""

    __slots__ = ("_masked", "at", "failed", "matcher")

    def __init__(self, matcher: LLMatcher, at: Trail, masked: Trail) -> None:
        self.matcher = matcher
        self.at = at
        self.failed = False
        self._masked = masked  # the mask that llguidance remembers is for some start of this text

    def moved_to(self, trail: Trail) -> "SharedParser":
        parser = self
        if trail[1] is self.at:
            self.matcher.consume_token(trail[0])
        else:
            back, ahead = route(self.at, trail)
            if len(back) > _MOST_SHARED:
                parser = SharedParser(self.matcher.deep_copy(), self.at, self._masked)
            parser.matcher.rollback(len(back))
            for token in ahead:  # one call would hold the GIL throughout
                parser.matcher.consume_token(token)
        parser.at = trail
        return parser

    def prepare_mask(self) -> None:
        """llguidance knows its last mask again by the number of lexemes, even if others have replaced them.

        A rollback doesn't make it forget. A mask for the place where the two texts part does.
        """
        if self.at[1] is not self._masked:
            back, ahead = route(self._masked, self.at)
            if back and not ahead:
                return
            if back:
                self.matcher.rollback(len(ahead))
                self.matcher.compute_bitmask()
                for token in ahead:
                    self.matcher.consume_token(token)
        self._masked = self.at
