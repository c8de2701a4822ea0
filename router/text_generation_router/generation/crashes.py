"""Tells a request that keeps killing the shards from those that were only there when it happened.

A crash counts against each request that the shards were working on, until that request gains a token.
After two it is a suspect, and runs alone. So the innocent clear themselves, and the culprit dies alone.
The choices of one HTTP request count as one, or it could spend a restart on each of them.
"""

from dataclasses import dataclass

_SUSPECT_AFTER = 2
# Fewer would fail a lone request for two crashes that had other causes.
_TOTAL_TO_FAIL, _ALONE_TO_FAIL = 3, 2


@dataclass(slots=True)
class CrashCount:
    total: int = 0
    alone: int = 0

    @property
    def suspect(self) -> bool:
        return self.total >= _SUSPECT_AFTER

    @property
    def guilty(self) -> bool:
        return self.total >= _TOTAL_TO_FAIL and self.alone >= _ALONE_TO_FAIL

    def clear(self) -> None:
        self.total = self.alone = 0
