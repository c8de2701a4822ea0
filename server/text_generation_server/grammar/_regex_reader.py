"""Reads a regex as Python's `re` does.

The engines never see a client's pattern, only what is rebuilt from this reading, so syntax that
Rust reads differently can't change its meaning.
"""

import re
import unicodedata
from enum import Enum, auto
from typing import NamedTuple

from . import _charsets as charsets
from ._charsets import Ranges
from ._errors import Budget, GrammarError, brief
from ._expr import MAX_NESTING, Expr, Ref, Text, alt, chars, count, repeat, seq

# Anchors are left in the expression as references, for `_regex` to resolve.
START = Ref("^")
END = Ref("$")


class Reading(Enum):
    r"""Which characters \d, \s, \w, the dot and case folding stand for."""

    PYTHON = auto()  # exactly those of `re`
    PLAIN = auto()  # those, less what nobody means: digits and spaces outside ASCII, the Kelvin sign for k
    PORTABLE = auto()  # those on which `re` and JavaScript agree
    TERMINAL = auto()  # PLAIN, in a lexer: there a lazy repeat changes what is matched


class _Class(NamedTuple):
    """What a class may generate, and what its negation may not."""

    sure: Ranges
    possible: Ranges

    def negated(self) -> "_Class":
        return _Class(charsets.complement(self.possible), charsets.complement(self.sure))


_QUANTIFIER = re.compile(r"[*+?]|\{(?!\})([0-9]*)(,?)([0-9]*)\}")
# It stops short of a character that a quantifier may apply to, which can stand behind a (?#comment).
_PLAIN_TEXT = re.compile(r"[^\\.^$*+?{\[()|\ud800-\udfff]+(?![*+?{]|\(\?#)")
_FLAGS = re.compile(r"\?([aimsux]*)(?:-([imsx]+))?([:)])")
_GROUP_NAME = re.compile(r"\?P?<[^\W\d]\w*>")
_COMMENT = re.compile(r"\(\?#(?:[^)\\]|\\.)*\)", re.DOTALL)
_LAYOUT = re.compile(r"[ \t\n\r\f\v]+|#(?:[^\n\\]|\\.)*", re.DOTALL)
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")
_CATEGORY = re.compile(r"([pP])\{(L[ultmo]?|M[nce]?|N[dlo]?|P[cdseifo]?|S[mcko]?|Z[slp]?|C[cf])\}")
_HEX = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})")
_OCTAL = re.compile(r"0[0-7]{0,2}|[1-3][0-7]{2}")
_NAMED_CHARACTER = re.compile(r"N\{([^}]{1,100})\}")
_CONTROLS = {"a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_REFUSED_GROUPS = {
    "?=": "look-ahead",
    "?!": "negative look-ahead",
    "?<=": "look-behind",
    "?<!": "negative look-behind",
    "?P=": "back-reference",
    "?(": "conditional back-reference",
    "?>": "atomic group",
}


class RegexReader:
    def __init__(self, pattern: str, reading: Reading, budget: Budget, flags: str = "") -> None:
        self._pattern = pattern
        self._reading = reading
        self._budget = budget
        self._flags = set(flags)
        self._at = 0

    def read(self) -> Expr:
        try:
            self._global_flags()
            expr = self._alternatives(0)
            if self._at < len(self._pattern):
                raise GrammarError(r"unbalanced ')'; write \) for the character")
        except GrammarError as error:
            raise GrammarError(f"{error} (at position {self._at} of {brief(self._pattern)})") from None
        return expr

    def _global_flags(self) -> None:
        while self._peek("(") and (flags := _FLAGS.match(self._pattern, self._at + 1)):
            if flags[3] != ")" or flags[2] or not flags[1]:
                return
            self._flags.update(flags[1])
            self._at = flags.end()

    def _alternatives(self, depth: int) -> Expr:
        if depth > MAX_NESTING:
            raise GrammarError(f"groups may be nested at most {MAX_NESTING} deep")
        options = [self._sequence(depth)]
        while self._take("|"):
            options.append(self._sequence(depth))
        return alt(options)

    def _sequence(self, depth: int) -> Expr:
        items = []
        self._skip_layout()
        while self._at < len(self._pattern) and not self._peek("|", ")"):
            plain = self._flags.isdisjoint("ix") and self._match(_PLAIN_TEXT)
            items.append(Text(plain[0]) if plain else self._quantified(self._atom(depth)))
            self._skip_layout()
        return seq(items)

    def _skip_layout(self) -> None:
        while self._match(_COMMENT) or ("x" in self._flags and self._match(_LAYOUT)):
            pass

    def _quantified(self, item: Expr) -> Expr:
        self._skip_layout()
        if not (found := self._match(_QUANTIFIER)):
            return item
        if self._take("+"):
            raise GrammarError("a possessive repeat is not supported; remove the second '+'")
        if self._take("?") and self._reading is Reading.TERMINAL:
            raise GrammarError('a lazy repeat is not supported in a terminal; write /"[^"]*"/ for /".*?"/')
        if found[0] in "*+?":
            return repeat(item, int(found[0] == "+"), 1 if found[0] == "?" else None)
        least, comma, most = found.groups()
        return repeat(item, count(least), count(most) if most else None if comma else count(least))

    def _atom(self, depth: int) -> Expr:
        if _QUANTIFIER.match(self._pattern, self._at):
            raise GrammarError("nothing to repeat; escape the character, or put a group before it")
        if self._take("("):
            return self._group(depth)
        if self._take("^") or self._take(r"\A"):
            return START
        if self._take("$") or self._take(r"\Z") or self._take(r"\z"):
            return END
        if self._peek(r"\b", r"\B"):
            raise GrammarError(r"a word boundary (\b, \B) is look-around, which is not supported; remove it")
        if self._take("["):
            found = self._class()
        elif self._take("."):
            breaks = "\n\r\u2028\u2029" if self._reading is Reading.PORTABLE else "\n"
            return chars(charsets.complement(charsets.of("" if "s" in self._flags else breaks)))
        elif isinstance(member := self._member(), int):
            if 0xD800 <= member <= 0xDFFF:
                raise GrammarError(r"a surrogate is not a character; write the character or \UXXXXXXXX")
            found = self._folded(((member, member),))
        else:
            found = member
        self._budget.spend(len(found.sure))
        return chars(found.sure)

    def _group(self, depth: int) -> Expr:
        for opening, name in _REFUSED_GROUPS.items():
            if self._peek(opening):
                raise GrammarError(f"{name} '({opening}' is not supported; write the pattern without it")
        outer = self._flags
        if flags := self._match(_FLAGS):
            if flags[3] == ")":
                raise GrammarError("flags must stand at the very start, or in a group such as (?i:...)")
            inherited = outer - {"a", "u"} if {"a", "u"} & set(flags[1]) else outer
            self._flags = inherited.union(flags[1]).difference(flags[2] or "")
        elif not self._match(_GROUP_NAME) and self._peek("?"):
            raise GrammarError("unknown kind of group after '(?'")
        inner = self._alternatives(depth + 1)
        if not self._take(")"):
            raise GrammarError("missing ')'")
        self._flags = outer
        return inner

    def _class(self) -> _Class:
        negated = self._take("^")
        first = self._at
        spans: list[tuple[int, int]] = []
        classes: list[_Class] = []
        while self._at == first or not self._take("]"):
            if self._at == len(self._pattern):
                raise GrammarError("missing ']'")
            if _POSIX_CLASS.match(self._pattern, self._at):
                raise GrammarError("a POSIX class such as [:alpha:] is not supported; list its characters")
            low = self._member(in_class=True)
            if isinstance(low, _Class):
                # JavaScript reads the "-" of [\w-.] as itself, and Python has no other reading.
                classes.append(low)
                self._budget.spend(len(low.possible))
                if self._take("-"):
                    spans.append((ord("-"), ord("-")))
            elif not self._peek("-]") and self._take("-"):
                high = self._member(in_class=True)
                if isinstance(high, _Class) or high < low:
                    raise GrammarError(r"bad character range; write \- for a hyphen")
                spans.append((low, high))
            else:
                spans.append((low, low))
        classes.append(self._folded(charsets.union(spans)))
        found = _Class(*(charsets.union(*sets) for sets in zip(*classes, strict=True)))
        return found.negated() if negated else found

    def _folded(self, ranges: Ranges) -> _Class:
        if "i" not in self._flags:
            return _Class(ranges, ranges)
        self._budget.spend(min(sum(high - low + 1 for low, high in ranges), 3000))  # letters with a case
        ascii_only = "a" in self._flags
        possible = charsets.with_other_case(ranges, ascii_only=ascii_only, loosely=True)
        if self._reading is Reading.PYTHON:
            return _Class(possible, possible)
        return _Class(charsets.with_other_case(ranges, ascii_only=ascii_only), possible)

    def _member(self, in_class: bool = False) -> int | _Class:
        """One character, or one class escape."""
        if (char := self._next()) != "\\":
            return ord(char)
        if digits := self._match(_HEX):
            return int(digits[0][1:], 16)
        if digits := self._match(_OCTAL):
            return int(digits[0], 8)
        if named := self._match(_NAMED_CHARACTER):
            try:
                return ord(unicodedata.lookup(named[1]))
            except (KeyError, TypeError):
                raise GrammarError(f"unknown character name {brief(named[1])}") from None
        if category := self._match(_CATEGORY):
            found = _Class(charsets.category(category[2]), charsets.category(category[2]))
            return found.negated() if category[1] == "P" else found
        char = self._next()
        if char in "dsw":
            return self._shorthand(char)
        if char in "DSW":
            return self._shorthand(char.lower()).negated()
        if char in _CONTROLS:
            return _CONTROLS[char]
        if char in "123456789k" and not in_class:
            raise GrammarError(rf"back-reference \{char} is not supported; write the pattern without it")
        if char in "pP":
            raise GrammarError(rf"\{char} takes a general category, as in \{char}{{L}} or \{char}{{Nd}}")
        if char.isascii() and char.isalnum():
            raise GrammarError(rf"bad escape \{char}")
        return ord(char)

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
