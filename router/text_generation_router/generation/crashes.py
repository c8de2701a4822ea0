"""Tells a request that keeps killing the shards from those that were only there when it happened.

A death counts against each request that the shards were working on, until that request gains a token.
After two it is a suspect, and runs alone. So the innocent clear themselves, and the culprit dies alone.
The choices of one HTTP request count as one, or it could spend a restart on each of them.
"""

from dataclasses import dataclass

_SUSPECT_AFTER = 2
# Fewer would fail a lone request for two deaths that had other causes.
_DEATHS_TO_FAIL, _LONE_DEATHS_TO_FAIL = 3, 2


@dataclass(slots=True)
class Record:
    deaths: int = 0
    lone_deaths: int = 0

    @property
    def suspect(self) -> bool:
        return self.deaths >= _SUSPECT_AFTER

    @property
    def guilty(self) -> bool:
        return self.deaths >= _DEATHS_TO_FAIL and self.lone_deaths >= _LONE_DEATHS_TO_FAIL

    def clear(self) -> None:
        self.deaths = self.lone_deaths = 0
