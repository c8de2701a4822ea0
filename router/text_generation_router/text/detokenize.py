"""Turns a stream of tokens' bytes into text, and finds stop strings in it."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def utf8_decoder() -> codecs.IncrementalDecoder:
    """A character that is split over tokens comes with the token that completes it, or becomes U+FFFD."""
    return _Utf8Decoder(errors="replace")


class StopFinder:
    """Passes text on up to the first stop string that is complete: with it or, to `strip` it, without."""

    def __init__(self, stop: Sequence[str], strip: bool) -> None:
        self.stopped = False
        self.found = ""  # the stop string
        self.dropped = 0  # characters that came after the stop string
        self._stop = tuple(sorted(stop))
        self._strip = strip
        self._tail = ""  # the end of the text, if a stop string could start with it
        self._held = ""  # as much of that as has not been passed on

    def push(self, text: str, hidden: bool = False) -> str:
        """A `hidden` text, that of a special token, can stop the output but is no part of it."""
        window = self._tail + text
        pending = self._held if hidden else self._held + text
        offset = len(self._tail) - len(self._held)  # of `pending` in the window
        seen = len(self._tail)  # no stop string ends in these
        starts = [(window.find(stop, max(seen - len(stop), 0)), stop) for stop in self._stop]
        if found := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            end, start = min(found)
            self.stopped, self.dropped, self._held = True, len(window) - end, ""
            self.found = window[start:end]
            return pending[: max((start if self._strip else end) - offset, 0)]
        start = self.first_start(window)
        split = max(start - offset, 0) if self._strip and not hidden else len(pending)
        self._tail, self._held = window[start:], pending[split:]
        return pending[:split]

    def first_start(self, text: str) -> int:
        """Where a stop string starts, or may once more text has come. Failing that, the text's length."""
        stops = self._stop
        for at in range(len(text)):
            after = bisect_left(stops, rest := text[at:])
            if rest.startswith(stops) or (after < len(stops) and stops[after].startswith(rest)):
                return at
        return len(text)

    def flush(self) -> str:
        """What was held back, now that no more text follows it."""
        held, self._held, self._tail = self._held, "", ""
        return held
