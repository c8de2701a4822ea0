"""The formats that are enforced. Any other is an annotation."""

import unicodedata
from functools import cache

from .._ir.expr import Expr, intersection_of
from .._regex.lowering import range_budget, whole_match
from .patterns import Pattern
from .ranges import MAX_WHOLE_DIGITS

_HEX = "[0-9a-fA-F]"

# Validators refuse the year 0, 29 February of a common year, and (most of them) a 60th second.
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"(({_YEAR})-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"

_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DURATION = f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{_IPV4})"
_AFTER_GAP = [*(f"({_GROUP}:){{{n}}}{_LAST_TWO}" for n in range(5, -1, -1)), _GROUP, ""]
_FULL_IPV6 = f"({_GROUP}:){{6}}{_LAST_TWO}"
_IPV6 = "|".join(
    [
        _FULL_IPV6,
        f"::{_AFTER_GAP[0]}",
        *(f"({_GROUP}(:{_GROUP}){{0,{n}}})?::{after}" for n, after in enumerate(_AFTER_GAP[1:])),
    ]
)

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_LONGEST_IDN = 40  # characters, so that Punycode makes at most 253 of them
_SYLLABLES = r"\u3041-\u3096\u30a1-\u30fa\u30fc\u4e00-\u9fa5\uac00-\ud7a3"  # kana, Han and Hangul
_POINTER = "(/([^/~]|~[01])*)*"
# The RFCs allow more than Python's jsonschema does: a variable that starts with % or has a prefix of four
# digits, "::" or a character beyond U+FFFF in an IRI, and a digit after a 0 in a relative pointer.
_VARIABLE = rf"[a-zA-Z0-9_]([a-zA-Z0-9_]|%{_HEX}{{2}})*(\.[a-zA-Z0-9_]+)*(:[1-9][0-9]{{0,2}}|\*)?"
_TEMPLATE = rf"([!#$&(-;=?-\[\]_a-z~]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_INTERNATIONAL = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"
_RELATIVE_POINTER = f"(0|[1-9]+0?)(#|{_POINTER})"


def _small_letters(*blocks: range) -> str:
    letters = (chr(code) for block in blocks for code in block)
    return "".join(c for c in letters if c.islower() and unicodedata.is_normalized("NFKC", c))


def _idn_hostname() -> str:
    """Only labels that are sure to fit 63 characters as Punycode, which is longer for letters far apart."""
    near = _small_letters(range(0xDF, 0x250), range(0x3AC, 0x3CF), range(0x430, 0x500))
    alphabets = near + _small_letters(range(0x1EA0, 0x1EFA))  # Latin, Greek, Cyrillic, and Vietnamese

    def short(letters: str, most: int) -> str:
        return f"[a-z0-9{letters}]([a-z0-9{letters}-]{{0,{most - 2}}}[a-z0-9{letters}])?"

    mostly_ascii = f"([a-z0-9][a-z0-9-]*)?[{alphabets}]([a-z0-9-]*[{alphabets}]){{0,3}}([a-z0-9-]*[a-z0-9])?"
    label = f"({_LABEL}|{mostly_ascii}|{short(near, 17)}|{short(alphabets + _SYLLABLES, 11)})"
    return rf"{label}(\.{label})*"


def _email(letters: str, hostname: str) -> str:
    atom = f"[a-zA-Z0-9!#$%&'*+/=?^_`{{|}}~{letters}-]+"
    return rf"{atom}(\.{atom})*@({hostname}|\[{_IPV4}\])"


def _uri(letters: str, relative: bool) -> str:
    """RFC 3986, or with more letters RFC 3987."""

    def one(extra: str) -> str:
        return f"([a-zA-Z0-9._~!$&'()*+,;={letters}{extra}-]|%{_HEX}{{2}})"

    path = f"(/{one(':@/')}*)?"
    authority = rf"//({one(':')}*@)?({one('')}*|\[({_FULL_IPV6 if letters else _IPV6})\])(:[0-9]*)?{path}"
    scheme = "[a-zA-Z][a-zA-Z0-9+.-]*:"
    rooted = f"{authority}|/({one(':@')}{one(':@/')}*)?"
    start = f"{scheme}({one(':@')}{one(':@/')}*)?|({scheme}){'?' * relative}({rooted})"
    if relative:
        start += f"|({one('@')}+{path})?"
    return rf"({start})(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"


def _regex(depth: int) -> str:
    """A part of the syntax that Python and JavaScript share. Groups nest `depth` deep."""
    escape = r"\\[dDsSwWnrt^$\\.*+?()\[\]{}|/]"
    member = rf"[^\\\[\]^-]|{escape}|\\-|a-[fz]|A-[FZ]|0-[1-9]|1-[1-9]"
    atom = rf"[^\\^$*+?()\[\]{{}}|]|{escape}|\[\^?-?({member})+-?\]"
    ordered = "|".join(f"{low},[{low}-9]" for low in range(10))
    quantifier = rf"([*+?]|\{{([0-9]{{1,3}},?|{ordered}|[0-9],[1-9][0-9]{{1,2}})\}})\??"
    group = rf"|\((\?:)?{_regex(depth - 1)}\)" if depth else ""
    return rf"([$^|]|\\b|({atom}{group})({quantifier})?)*"


# What is generated, and a loose pattern outside which no validator takes a string for the format.
_FORMATS = {
    "date": (_DATE, r"[0-9]{4}-?[0-9W][0-9-]*\n?"),
    "time": (_TIME, "[0-9]{2}:[0-9]{2}:.*"),
    "date-time": (f"{_DATE}[tT]{_TIME}", "[0-9]{4}-[0-9]{2}-[0-9]{2}.+"),
    "duration": (_DURATION, "[+-]?P.*"),
    "email": (_email("", _HOSTNAME), ".*@.*"),
    "idn-email": (_email(_INTERNATIONAL, _idn_hostname()), ".*@.*"),
    "hostname": (_HOSTNAME, "[^ /:@]+"),
    "idn-hostname": (_idn_hostname(), "[^ /:@]*"),
    "ipv4": (_IPV4, r"[0-9]+(\.[0-9]+){3}"),
    "ipv6": (_IPV6, "[0-9a-fA-F]*:[0-9a-fA-F]*:.*"),
    "uri": (_uri("", False), "[a-zA-Z][a-zA-Z0-9+.-]*:[^ ]*"),
    "iri": (_uri(_INTERNATIONAL, False), "[a-zA-Z][a-zA-Z0-9+.-]*:[^ ]*"),
    "uri-reference": (_uri("", True), "[^ ]*"),
    "iri-reference": (_uri(_INTERNATIONAL, True), "[^ ]*"),
    "uri-template": (_TEMPLATE, ".*"),
    "uuid": (f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", ".{8}(-.{4}){3}-.{12,}"),
    "regex": (_regex(2), ".*"),
    "json-pointer": (_POINTER, "(/.*)?"),
    "relative-json-pointer": (_RELATIVE_POINTER, r"([0-9]|[^\x00-\x7f]).*"),
}
# What a name with a host must match as well. A label such as xn--a would have to be valid Punycode, and IDNA
# refuses ab--c too. They say what may stand, since a negation beside a `pattern` is too much for llguidance.
_NO_HYPHENS = "[^.]{0,3}|[^.]{2}([^.-][^.]|-[^.-])[^.]*"  # as a label's third and fourth character
_NO_PREFIX = f"{_NO_HYPHENS}|([^.xX][^.]|[xX][^.nN])--[^.]*"
_IDNA_LABELS = rf"({_NO_HYPHENS})(\.({_NO_HYPHENS}))*"
_HOST_RULES = {
    "hostname": (".{1,253}", rf"({_NO_PREFIX})(\.({_NO_PREFIX}))*"),
    "idn-hostname": (f"[ -~]{{1,253}}|.{{1,{_LONGEST_IDN}}}", _IDNA_LABELS),
    "idn-email": (f"[^@]*@([ -~]*|.{{1,{_LONGEST_IDN}}})", f"[^@]*@([ -~]*|{_IDNA_LABELS})"),
}
# The formats in which a number could go on for ever, and the digits that stand for the + of its `[0-9]+`.
_MAX_DIGITS = {
    "time": 9,
    "date-time": 9,
    "duration": MAX_WHOLE_DIGITS,
    "relative-json-pointer": MAX_WHOLE_DIGITS - 1,  # and a 0
}

FORMAT_NAMES = tuple(_FORMATS)


def format_pattern(name: str) -> Pattern | None:
    return _pattern(name) if name in _FORMATS else None


@cache
def _pattern(name: str) -> Pattern:
    strict, loose = _FORMATS[name]
    sure = intersection_of(map(_read, (strict, *_HOST_RULES.get(name, ()))))
    bounded = None
    if most := _MAX_DIGITS.get(name):
        bounded = _read(strict.replace("-9]+", f"-9]{{1,{most}}}"))
    return Pattern(sure, lambda: _read(loose), is_format=True, bounded=bounded)


def _read(pattern: str) -> Expr:
    return whole_match(f"(?s){pattern}", range_budget())
