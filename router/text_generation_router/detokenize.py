"""Turns a stream of tokens' bytes into text, and finds stop strings in it."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """A character that is split over tokens belongs to the token that completes it."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self.cut = False  # whether text after the stop string was dropped
        self._decoder = _Utf8Decoder(errors="replace")
        self._stop = stop
        self._overlap = max(map(len, stop), default=1) - 1
        self._tail = ""  # as much of the text as a stop string could still start in

    def push(self, piece: bytes, last: bool = False) -> str:
        """The text that `piece` adds, ending with the first stop string that it completes.

        In the `last` piece, an unfinished character becomes U+FFFD.
        """
        text = self._decoder.decode(piece, last)
        if not self._stop:
            return text
        window = self._tail + text
        ends = [start + len(stop) for stop in self._stop if (start := window.find(stop)) >= 0]
        if ends:
            self.stopped, self.cut = True, min(ends) < len(window)
            return window[len(self._tail) : min(ends)]
        self._tail = window[-self._overlap :] if self._overlap else ""
        return text
