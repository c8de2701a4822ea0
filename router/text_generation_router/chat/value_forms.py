"""Placeholders such as `"YYYY-MM-DD"`, for strings that a model would otherwise copy as the text spells them.

The quotes matter: a small model follows a placeholder far better than a description. None may be a valid
value or hold an example, as the model would copy that.
"""

import re
from typing import Any

_DATE, _DATE_TIME = '"YYYY-MM-DD"', '"YYYY-MM-DDThh:mm:ssZ" (24h)'
_BY_FORMAT = {
    "date": _DATE,
    "time": '"hh:mm:ssZ" (24h)',
    "date-time": _DATE_TIME,
    "duration": '"PnDTnHnMnS" (ISO 8601)',
}
_BY_SHAPE = {  # each 9 is a digit
    "9999-99-99": _DATE,
    "9999-99-99T99:99": '"YYYY-MM-DDThh:mm" (24h)',
    "99:99": '"hh:mm" (24h)',
    "99:99:99": '"hh:mm:ss" (24h)',
}
_DATE_TIME_SHAPE = re.compile(r"9999-99-99T99:99[^ A-Ya-y]+")  # with seconds or a zone, but no further text
_LONGEST_PATTERN = 300  # characters; no pattern for a date is longer


def for_format(name: Any) -> str | None:
    return _BY_FORMAT.get(name) if isinstance(name, str) else None


def for_pattern(pattern: Any) -> str | None:
    """Many schemas ask for a date or a time with a regex, which tells a small model nothing of the order."""
    if not isinstance(pattern, str) or len(pattern) > _LONGEST_PATTERN:
        return None
    if pattern.lstrip("^(?:").startswith("[0-5]"):  # minutes come first, not hours
        return None
    shape = re.sub(
        r"(?:\\d|\[[\d-]+\]|\d)(?:\{([1-4])\}|\?)?", lambda digit: "9" * int(digit[1] or 1), pattern
    )
    shape = re.sub(r"\((?:\?:)?(9+)(?:\|\1)*\)", r"\1", shape).strip("^$").replace("\\-", "-")
    return _DATE_TIME if _DATE_TIME_SHAPE.fullmatch(shape) else _BY_SHAPE.get(shape)
