"""How likely a draft model's tokens are to hold, for one request."""

_USUAL = 0.72  # of its tokens, before the request's own record says more
_WEIGHT = 10  # of that first guess, in tokens
_FADING = 0.96  # of the record, with each token
_SUREST = 0.98


class Acceptance:
    def __init__(self) -> None:
        self._tried = self._held = self._expected = 0.0

    @property
    def usual(self) -> float:
        """For a token that is not yet drawn."""
        return min((self._held + _WEIGHT * _USUAL) / (self._tried + _WEIGHT), _SUREST)

    def chance(self, probability: float) -> float:
        """For a token to which the draft model gives this probability."""
        prior = _WEIGHT * _USUAL
        return min(_calibrated(probability) * (self._held + prior) / (self._expected + prior), _SUREST)

    def record(self, probability: float, held: bool) -> None:
        self.fade()
        self._tried += 1
        self._held += held
        self._expected += _calibrated(probability)

    def fade(self) -> None:
        self._tried *= _FADING
        self._held *= _FADING
        self._expected *= _FADING


def _calibrated(probability: float) -> float:
    """A larger model is surer than a small one, and often takes what that only leans to."""
    return 0.08 + 0.92 * probability
