"""Reads a regex as Python's `re` does, and as JavaScript does where `re` has no reading.

The engines never see a client's pattern, only what is rebuilt from this reading, so syntax that
Rust reads differently can't change its meaning.
"""

import re
import unicodedata
from enum import Enum, auto
from typing import NamedTuple

from .._errors import GrammarError, WorkBudget, brief
from .._ir import charsets as charsets
from .._ir.charsets import Ranges
from .._ir.expr import EMPTY, MAX_NESTING, NOTHING, Expr, Repeat, Text, alt, chars, count, repeat, seq, text
from .back_references import BackReference, Conditional, Group, expand
from .looks import END, LOOSE_END, START, Look


class Reading(Enum):
    r"""Which characters \d, \s, \w, the dot and case folding stand for."""

    PYTHON = auto()  # exactly those of `re`
    PLAIN = auto()  # those, less what nobody means: digits and spaces outside ASCII, the Kelvin sign for k
    PORTABLE = auto()  # those on which `re` and JavaScript agree
    TERMINAL = auto()  # PLAIN, in a lexer: there a lazy repeat changes what is matched


class LazyRepeat(Repeat):
    """One that takes as few turns as it can. Only a terminal has them."""

    __slots__ = ()


class _Class(NamedTuple):
    """What a class may generate, and what its negation may not."""

    sure: Ranges
    possible: Ranges

    def negated(self) -> "_Class":
        return _Class(charsets.complement(self.possible), charsets.complement(self.sure))


_ANY = _Class(charsets.ANY, charsets.ANY)
_LINE = _Class(charsets.of("\n"), charsets.of("\n")).negated()
_PORTABLE_LINE = _Class(charsets.of("\n"), charsets.of("\n\r\u2028\u2029")).negated()

_QUANTIFIER = re.compile(r"[*+?]|\{(?!\})([0-9]*)(,?)([0-9]*)\}")
# It stops short of a character that a quantifier may apply to, which can stand behind a (?#comment).
_PLAIN_TEXT = re.compile(r"[^\\.^$*+?{\[()|\ud800-\udfff]+(?![*+?{]|\(\?#)")
_FLAGS = re.compile(r"\?([aimsux]*)(?:-([imsx]+))?([:)])")
_GROUP_NAME = re.compile(r"\?P?<([^\W\d]\w*)>")
_BACK_REFERENCE = re.compile(
    r"\\(?![1-3][0-7]{2})([1-9][0-9]?)|\\k<(\w+)>|\\k'(\w+)'|\\[gk]\{(\w+)\}|\\g([0-9]+)|\(\?P=(\w+)\)"
)
# `(?=(x*))\1`, which is how a repeat is made possessive where `(x*+)` is not known.
_CAPTURED_AHEAD = re.compile(
    r"\(\?=\(((?:\\.|\[[^\[\]]+\]|[^\\()\[|^$])[*+?])\)\)\\([1-9])(?![0-9*+?{]|\(\?#)"
)
_CONDITION = re.compile(r"\?\((\w+)\)")
_COMMENT = re.compile(r"\(\?#(?:[^)\\]|\\.)*\)", re.DOTALL)
_VERBOSE_IGNORED = re.compile(r"[ \t\n\r\f\v]+|#(?:[^\n\\]|\\.)*", re.DOTALL)
_POSIX_CLASS = re.compile(r"\[:(\^?)([A-Za-z]+|[<>]):\]")
_POSIX_CLASSES = {  # the first and last character of each range
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\x00\x7f",
    "blank": "\t\t  ",
    "cntrl": "\x00\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
_CATEGORY = re.compile(r"L[ultmo]?|M[nce]?|N[dlo]?|P[cdseifo]?|S[mcko]?|Z[slp]?|C[cf]")
_PROPERTY = re.compile(r"([pP])(?:\{([A-Za-z][\w =-]{0,60})\}|([LMNPSZ]))", re.ASCII)
_BRACED_HEX = re.compile(r"[ux]\{0*((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\}")
_CONTROL_LETTER = re.compile(r"c[A-Za-z]")
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATE_PAIR = re.compile(f"({_HIGH})({_LOW})")
_SURROGATE_CLASSES = re.compile(
    "".join(rf"({half}|\[(?:{half}(?:-{half})?){{1,100}}\])" for half in (_HIGH, _LOW))
)
_SURROGATE_SPAN = re.compile(r"\\u(....)(?:-\\u(....))?")
# After "[": JavaScript's [^] and [], where no later "]" could close the class that Python sees.
_EMPTY_CLASS = re.compile(r"\^?\](?=(?:[^\]\\]|\\.)*+\Z)", re.DOTALL)
_AMBIGUOUS_CLASS = re.compile(r"\^\](?:[*+?)|]|\{[0-9])(?:[^\[\]\\]|\\.)*+\[(?!\])", re.DOTALL)
_HEX = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})")
_OCTAL = re.compile(r"0[0-7]{0,2}|[1-3][0-7]{2}")
_OCTAL_IN_CLASS = re.compile(r"[0-3][0-7]{2}|[0-7]{1,2}+(?![0-7])")  # where it can't be a back-reference
_NAMED_CHARACTER = re.compile(r"N\{([^}]{1,100})\}")
_CONTROLS = {"a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_LOOK = re.compile(r"\?(<?)([=!])")


class RegexReader:
    """Anchors and look-around are left in the expression as `Look`s."""

    def __init__(self, pattern: str, reading: Reading, budget: WorkBudget, flags: str = "") -> None:
        self._pattern = pattern
        self._reading = reading
        self._budget = budget
        self._flags = set(flags)
        self._properties: set[str] = set()
        self._at = 0
        self._negated = False  # inside an odd number of negative looks, where to match less allows more
        self._last_class: tuple[Expr, _Class] | None = None  # the last atom of one character
        self._groups: list[bool] = []  # whether each is closed
        self._numbers: dict[str, int] = {}  # by name
        self._referred: set[int] = set()

    def read(self, whole: bool = False) -> Expr:
        """`whole` says that no other text stands beside a match."""
        flags = self._flags.copy()
        expr = self._pass()
        if not self._referred:
            return expr
        self._at, self._flags, self._groups = 0, flags, []  # only now is it known which groups matter
        expr = self._pass()
        try:
            return expand(expr, whole)
        except GrammarError as error:
            raise GrammarError(f"{error} (in {brief(self._pattern)})") from None

    def _pass(self) -> Expr:
        try:
            self._global_flags()
            expr = self._alternatives(0)
            if self._at < len(self._pattern):
                raise GrammarError(r"unbalanced ')'; write \) for the character")
        except GrammarError as error:
            raise GrammarError(f"{error} (at position {self._at} of {brief(self._pattern)})") from None
        return expr

    def _global_flags(self) -> None:
        if self._peek("^(") and (flags := _FLAGS.match(self._pattern, 2)) and flags[3] == ")":
            self._pattern = f"({flags[0]}^{self._pattern[flags.end() :]}"
        while self._peek("(") and (flags := _FLAGS.match(self._pattern, self._at + 1)):
            if flags[3] != ")" or flags[2] or not flags[1]:
                return
            self._flags.update(flags[1])
            self._at = flags.end()

    def _alternatives(self, depth: int) -> Expr:
        options = [self._sequence(depth)]
        while self._take("|"):
            options.append(self._sequence(depth))
        return alt(options)

    def _sequence(self, depth: int) -> Expr:
        if depth > MAX_NESTING:
            raise GrammarError(f"groups may be nested at most {MAX_NESTING} deep")
        items = []
        self._skip_ignored()
        while self._at < len(self._pattern) and not self._peek("|", ")"):
            plain = self._flags.isdisjoint("ix") and self._match(_PLAIN_TEXT)
            items.append(Text(plain[0]) if plain else self._quantified(self._atom(depth)))
            self._skip_ignored()
        return seq(items)

    def _skip_ignored(self) -> None:
        while self._match(_COMMENT) or ("x" in self._flags and self._match(_VERBOSE_IGNORED)):
            pass

    def _quantified(self, item: Expr) -> Expr:
        self._skip_ignored()
        if not (found := self._match(_QUANTIFIER)):
            return item
        possessive = self._take("+")
        lazy = not possessive and self._take("?") and self._reading is Reading.TERMINAL
        if found[0] in "*+?":
            least, most = int(found[0] == "+"), 1 if found[0] == "?" else None
        else:
            low, comma, high = found.groups()
            least, most = count(low), count(high) if high else None if comma else count(low)
        expr = self._possessive(item, least, most) if possessive else repeat(item, least, most)
        return (
            LazyRepeat(item, least, most) if lazy and isinstance(expr, Repeat) and expr is not item else expr
        )

    def _possessive(self, item: Expr, least: int, most: int | None) -> Expr:
        """It stops only at its maximum, or where no further turn would match."""
        if not self._last_class or item is not self._last_class[0]:
            raise GrammarError(
                "a possessive repeat is supported only of one character; remove the second '+'"
            )
        stop = self._next_to(self._last_class[1], "a possessive repeat", ahead=True, negative=True)
        full = NOTHING if most is None else repeat(item, most, most)
        return alt([seq([repeat(item, least, most), stop]), full])

    def _atom(self, depth: int) -> Expr:
        if _QUANTIFIER.match(self._pattern, self._at):
            raise GrammarError("nothing to repeat; escape the character, or put a group before it")
        if reference := self._match(_BACK_REFERENCE):
            return self._back_reference("".join(reference.groups("")))
        ahead = "x" not in self._flags and _CAPTURED_AHEAD.match(self._pattern, self._at)
        if ahead and int(ahead[2]) == len(self._groups) + 1:
            self._pattern = f"{self._pattern[: self._at]}({ahead[1]}+){self._pattern[ahead.end() :]}"
        if self._take("("):
            return self._group(depth)
        if anchor := self._anchor():
            return anchor
        if halves := self._match(_SURROGATE_CLASSES):
            found = self._folded(self._paired(halves[1], halves[2]), self._flags)
        elif self._take("["):
            found = self._class()
        elif self._take("."):
            found = _ANY if "s" in self._flags else self._within_line()
        elif isinstance(member := self._member(), int):
            if 0xD800 <= member <= 0xDFFF:
                raise GrammarError(r"a surrogate is not a character; write the character or \UXXXXXXXX")
            found = self._folded(((member, member),), self._flags)
        else:
            found = member
        self._last_class = self._chars(found, self._negated), found
        return self._last_class[0]

    def _back_reference(self, name: str) -> Expr:
        flags, negated = self._flags, self._negated

        def matching(value: str | None) -> Expr:
            if value is None:  # Python then fails, and JavaScript matches the empty text
                return EMPTY if negated and self._reading is Reading.PORTABLE else NOTHING
            if "i" not in flags:
                return text(value)
            return seq(self._chars(self._folded(charsets.of(char), flags), negated) for char in value)

        return BackReference(self._closed_group(name), matching)

    def _closed_group(self, name: str) -> str:
        number = count(name) if name.isascii() and name.isdigit() else self._numbers.get(name, 0)
        if not 0 < number <= len(self._groups) or not self._groups[number - 1]:
            raise GrammarError(f"no group {brief(name)} ends before this back-reference; put the group first")
        self._referred.add(number)
        return str(number)

    def _chars(self, found: _Class, negated: bool) -> Expr:
        ranges = found.possible if negated else found.sure
        self._budget.spend(len(ranges))
        return chars(ranges)

    def _within_line(self) -> _Class:
        return _PORTABLE_LINE if self._reading is Reading.PORTABLE else _LINE

    def _anchor(self) -> Expr | None:
        if "m" in self._flags and self._peek("^", "$"):
            anchor = START if self._next() == "^" else END
            return self._next_to(self._within_line(), anchor.name, anchor.ahead, negative=True)
        if self._take("^") or self._take(r"\A"):
            return START
        if self._take("$"):
            loose = self._reading in (Reading.PYTHON, Reading.TERMINAL) or self._negated
            return LOOSE_END if loose else END
        if self._take(r"\Z") or self._take(r"\z"):
            return END
        if not (edge := self._take(r"\b")) and not self._take(r"\B"):
            return None
        word, name = self._shorthand("w"), r"a word boundary (\b, \B)"
        options = [
            seq([self._next_to(word, name, False, outside), self._next_to(word, name, True, outside != edge)])
            for outside in (False, True)
        ]
        if not edge and not self._negated:  # before 3.14, Python's \B fails in an empty text
            some_text = [self._next_to(_ANY, name, ahead, negative=False) for ahead in (False, True)]
            options[1] = seq([options[1], alt(some_text)])
        return alt(options)

    def _next_to(self, found: _Class, name: str, ahead: bool, negative: bool) -> Expr:
        return Look(name, ahead, negative, self._chars(found, self._negated != negative))

    def _paired(self, highs: str, lows: str) -> Ranges:
        """The characters that JavaScript spells with one surrogate from each."""
        high_spans, low_spans = (
            [(int(first, 16), int(last or first, 16)) for first, last in _SURROGATE_SPAN.findall(half)]
            for half in (highs, lows)
        )
        leads = {high for first, last in high_spans for high in range(first, last + 1)}
        self._budget.spend(len(leads) * len(low_spans))
        spans = ((_joined(high, a), _joined(high, b)) for high in leads for a, b in low_spans if a <= b)
        return charsets.union(spans)

    def _group(self, depth: int) -> Expr:
        if self._peek("?>"):
            raise GrammarError("an atomic group '(?>' is not supported; write '(?:'")
        if condition := self._match(_CONDITION):
            return self._conditional(self._closed_group(condition[1]), depth + 1)
        outer, negated, number = self._flags, self._negated, 0
        if look := self._match(_LOOK):
            self._negated ^= look[2] == "!"
        elif flags := self._match(_FLAGS):
            if flags[3] == ")":
                raise GrammarError("flags must stand at the very start, or in a group such as (?i:...)")
            inherited = outer - {"a", "u"} if {"a", "u"} & set(flags[1]) else outer
            self._flags = inherited.union(flags[1]).difference(flags[2] or "")
        elif (named := self._match(_GROUP_NAME)) or not self._peek("?"):
            self._groups.append(False)
            number = len(self._groups)
            if named and self._numbers.setdefault(named[1], number) != number:
                self._numbers[named[1]] = 0  # JavaScript allows a name twice, but not what it would refer to
        else:
            raise GrammarError("unknown kind of group after '(?'")
        inner = self._alternatives(depth + 1)
        if not self._take(")"):
            raise GrammarError("missing ')'")
        self._flags, self._negated = outer, negated
        if look:
            return Look(
                f"look-{'behind' if look[1] else 'ahead'} '({look[0]}'", not look[1], look[2] == "!", inner
            )
        if number:
            self._groups[number - 1] = True
        return Group(str(number), inner) if number in self._referred else inner

    def _conditional(self, group: str, depth: int) -> Expr:
        yes, no = self._sequence(depth), self._sequence(depth) if self._take("|") else EMPTY
        if not self._take(")"):
            raise GrammarError("missing ')' after the two branches of a conditional")
        return Conditional(group, yes, no)

    def _class(self) -> _Class:
        if empty := self._match(_EMPTY_CLASS):
            return _ANY if empty[0] == "^]" else _ANY.negated()
        if _AMBIGUOUS_CLASS.match(self._pattern, self._at):
            raise GrammarError(r"Python and JavaScript read this '[^]' differently; write [\s\S] or [^\]")
        negated = self._take("^")
        first = self._at
        spans: list[tuple[int, int]] = []
        classes: list[_Class] = []
        while self._at == first or not self._take("]"):
            if self._at == len(self._pattern):
                raise GrammarError("missing ']'")
            low = self._member(in_class=True)
            if isinstance(low, _Class):
                # JavaScript reads the "-" of [\w-.] as itself, and Python has no other reading.
                classes.append(low)
                self._budget.spend(len(low.possible))
                if self._take("-"):
                    spans.append((ord("-"), ord("-")))
            elif not self._peek("-]") and self._take("-"):
                # In [\uD800-\uDBFF\uDC00-\uDFFF], the two in the middle belong to different ranges.
                high = self._member(in_class=True, pairs=not 0xD800 <= low <= 0xDFFF)
                if isinstance(high, _Class):
                    classes.append(high)
                    self._budget.spend(len(high.possible))
                    spans += [(low, low), (ord("-"), ord("-"))]
                elif high < low:
                    raise GrammarError(r"bad character range; write \- for a hyphen")
                else:
                    spans.append((low, high))
            else:
                spans.append((low, low))
        classes.append(self._folded(charsets.union(spans), self._flags))
        found = _Class(*(charsets.union(*sets) for sets in zip(*classes, strict=True)))
        return found.negated() if negated else found

    def _posix_class(self, name: str) -> _Class:
        if (ends := _POSIX_CLASSES.get(name)) is None:
            raise GrammarError(f"unknown POSIX class {brief(name)}; use one of {', '.join(_POSIX_CLASSES)}")
        return self._folded(tuple(zip(map(ord, ends[::2]), map(ord, ends[1::2]), strict=True)), self._flags)

    def _folded(self, ranges: Ranges, flags: set[str]) -> _Class:
        if "i" not in flags:
            return _Class(ranges, ranges)
        self._budget.spend(min(sum(high - low + 1 for low, high in ranges), 3000))  # letters with a case
        ascii_only = "a" in flags
        possible = charsets.with_other_case(ranges, ascii_only=ascii_only, loosely=True)
        if self._reading is Reading.PYTHON:
            return _Class(possible, possible)
        return _Class(charsets.with_other_case(ranges, ascii_only=ascii_only), possible)

    def _member(self, in_class: bool = False, pairs: bool = True) -> int | _Class:
        """One character, or one class escape."""
        if in_class and (posix := self._match(_POSIX_CLASS)):
            return self._posix_class(posix[2]).negated() if posix[1] else self._posix_class(posix[2])
        if pairs and (pair := self._match(_SURROGATE_PAIR)):
            return _joined(int(pair[1][2:], 16), int(pair[2][2:], 16))
        if (char := self._next()) != "\\":
            return ord(char)
        if digits := self._match(_BRACED_HEX):
            return int(digits[1], 16)
        if letter := self._match(_CONTROL_LETTER):
            return ord(letter[0][1]) % 32
        if digits := self._match(_HEX):
            return int(digits[0][1:], 16)
        if digits := self._match(_OCTAL_IN_CLASS if in_class else _OCTAL):
            return int(digits[0], 8)
        if named := self._match(_NAMED_CHARACTER):
            try:
                return ord(unicodedata.lookup(named[1]))
            except (KeyError, TypeError, UnicodeEncodeError):
                raise GrammarError(f"unknown character name {brief(named[1])}") from None
        if named := self._match(_PROPERTY):
            found = self._property(named[2] or named[3])
            return found.negated() if named[1] == "P" else found
        char = self._next()
        if char in "dsw":
            return self._shorthand(char)
        if char in "DSW":
            return self._shorthand(char.lower()).negated()
        if char in _CONTROLS:
            return _CONTROLS[char]
        if char in "pP":
            raise GrammarError(rf"\{char} takes a property, as in \{char}{{L}} or \{char}{{Script=Greek}}")
        if char.isascii() and char.isalnum():
            raise GrammarError(rf"bad escape \{char}")
        return ord(char)

    def _property(self, name: str) -> _Class:
        if _CATEGORY.fullmatch(name):
            return _Class(charsets.category(name), charsets.category(name))
        if name not in self._properties:
            self._properties.add(name)
            self._budget.spend(5000)  # a scan of all characters
        if (ranges := charsets.unicode_property(name)) is None:
            raise GrammarError(f"unknown Unicode property {brief(name)}")
        return _Class(ranges, ranges)

    def _shorthand(self, letter: str) -> _Class:
        possible = charsets.python_class(letter, "a" in self._flags)
        portable = self._reading is Reading.PORTABLE
        if self._reading is Reading.PYTHON or "u" in self._flags or (letter == "w" and not portable):
            return _Class(possible, possible)
        if letter == "s" and portable:
            possible = charsets.union(possible, charsets.of("\ufeff"))
        return _Class(charsets.python_class(letter, True), possible)

    def _next(self) -> str:
        if self._at == len(self._pattern):
            raise GrammarError("the pattern ends too early")
        self._at += 1
        return self._pattern[self._at - 1]

    def _peek(self, *prefixes: str) -> bool:
        return self._pattern.startswith(prefixes, self._at)

    def _take(self, prefix: str) -> bool:
        if found := self._pattern.startswith(prefix, self._at):
            self._at += len(prefix)
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._pattern, self._at):
            self._at = found.end()
        return found


def _joined(high: int, low: int) -> int:
    return 0x10000 + (high - 0xD800 << 10) + low - 0xDC00
