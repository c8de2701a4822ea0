"""Turns a stream of tokens' bytes into text, and finds stop strings in it."""

import codecs
from collections.abc import Sequence

from text_generation_proto.markers import find_marker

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
        self._stop = stop
        self._strip = strip
        self._tail = ""  # the end of the text, if a stop string could start with it
        self._held = ""  # as much of that as has not been passed on

    def push(self, text: str, hidden: bool = False) -> str:
        """A `hidden` text, that of a special token, can stop the output but is no part of it."""
        window = self._tail + text
        pending = self._held if hidden else self._held + text
        offset = len(self._tail) - len(self._held)  # of `pending` in the window
        matches = [(*find_marker(window, stop), len(stop)) for stop in self._stop]
        if found := [(start + length, start) for start, whole, length in matches if whole]:
            end, start = min(found)
            self.stopped, self.dropped, self._held = True, len(window) - end, ""
            self.found = window[start:end]
            return pending[: max((start if self._strip else end) - offset, 0)]
        start = min(start for start, _, _ in matches)
        split = max(start - offset, 0) if self._strip and not hidden else len(pending)
        self._tail, self._held = window[start:], pending[split:]
        return pending[:split]

    def flush(self) -> str:
        """What was held back, now that no more text follows it."""
        held, self._held, self._tail = self._held, "", ""
        return held
