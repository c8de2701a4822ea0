"""Tells the dialects apart. A text that two of them could mean differently is refused, not guessed at."""

import math
import re
from collections.abc import Callable
from functools import cache

from .._errors import GrammarError, brief
from .._ir.expr import references
from .._size_limits import SizeLimits
from .._tokenizer.token_index import TokenIndex
from .dialect import Dialect
from .gbnf import GbnfDialect
from .iso import IsoDialect
from .lark import LarkDialect
from .w3c import W3cDialect

SYNTAXES = ("gbnf", "lark", "w3c", "iso")

_FIRST_RULE = re.compile(
    r"(?:\s+|(?:#|//)[^\n]*|/\*.*?\*/|\(\*.*?\*\))*+(?:\[\w+\])?[\w\s<>-]++(::=|:?=)", re.DOTALL
)
_GBNF_PIECE = re.compile(r'"(?:[^"\\\n]|\\.)*+"|\[(?:[^\]\\\n]|\\.)*+\]|#[^\n]*')
_W3C_PIECE = re.compile(
    r""""[^"\n]*"|'[^'\n]*'|\[[^\]\n]+\]|/\*.*?\*/|(?://|#(?!x[0-9a-fA-F]))[^\n]*|>[ \t]+[*+]""", re.DOTALL
)
_CODE = re.compile(r"#x[0-9a-fA-F]+\b")
_NUMBERED_RULE = re.compile(r"\[[0-9]+[a-z]?\][ \t]*[\w-]+\s*::=")
_QUOTED_FIRST = re.compile(r"""\[\s*(?:"[^"\\]+"|'[^'\\]+'|<\w[\w -]*>)(?:\s[^\]]*|[|"'<,][^\]]*)?\]""")
_QUOTES_ONLY = re.compile(r"""\[["'`‘’“”]+\]""")
_STRING = "\"[^\"]+\"|'[^']+'"
_SIGN_OR_OPTIONS = re.compile(rf"""\[\s*(?:(["'])-\1|(?:{_STRING})(?:\s*\|\s*(?:{_STRING}))+)\s*\]""")
_SHORT_CLASS = re.compile(r"\w{1,2}|(?:\w-\w)+")
_NAME_FIRST = re.compile(r"""\[\s*([\w-]+)(?:\s*\]|\s*[|,]?\s*["']\S|\s*[|,]\s*\w|\s+\w)""")


def read(text: str, syntax: str, sizes: SizeLimits, tokens: TokenIndex | None) -> Dialect:
    """The dialect that `syntax` names, or else the one that `text` is written in, having read it."""
    gbnf, lark, w3c, iso = dialects = (
        GbnfDialect(tokens),
        LarkDialect(tokens, sizes),
        W3cDialect(),
        IsoDialect(),
    )
    if syntax in SYNTAXES:
        return dialects[SYNTAXES.index(syntax)].read(text)
    if not (first := _FIRST_RULE.match(text)):
        return lark.read(text)
    gbnf.start = ""
    errors: dict[Dialect, GrammarError] = {}

    @cache
    def reads(dialect: Dialect) -> bool:
        try:
            dialect.read(text)
        except GrammarError as error:
            errors[dialect] = error
        return dialect not in errors

    def gbnf_doubt() -> GrammarError | None:
        return _numbers_doubt(text) or _bracket_doubt(text, _GBNF_PIECE, gbnf, lambda: reads(iso))

    if first[1] != "::=":
        if reads(iso):
            return iso
    elif (reads(gbnf) or gbnf.progress == math.inf) and "root" in gbnf.heads:
        # llama.cpp would parse it, so it is GBNF unless it reads like something else.
        if not (doubt := gbnf_doubt()):
            if gbnf in errors:
                raise errors[gbnf]
            return gbnf
        if reads(gbnf) and (not reads(w3c) or _bracket_doubt(text, _W3C_PIECE, w3c) or _w3c_doubt(text)):
            raise doubt

    if reads(w3c):
        if (doubt := _bracket_doubt(text, _W3C_PIECE, w3c)) and reads(iso):
            return iso
        if doubt := doubt or _w3c_doubt(text):
            raise doubt
        return w3c
    if reads(iso):
        return iso
    if first[1] == "::=" and reads(gbnf) and not _numbers_doubt(text):
        if doubt := gbnf_doubt():
            raise doubt
        return gbnf
    if gbnf in errors and ("root" not in gbnf.heads or _numbers_doubt(text)):
        errors[gbnf] = errors.pop(gbnf)  # last among those that read equally far
    raise errors[max(errors, key=lambda dialect: dialect.progress)]


def _numbers_doubt(text: str) -> GrammarError | None:
    for piece in _GBNF_PIECE.finditer(text):
        code = _CODE.search(piece[0]) if piece[0].startswith("[") else _CODE.match(piece[0])
        if code or _NUMBERED_RULE.match(text, piece.start()):
            return _doubt(piece, 'is read differently by GBNF and W3C; set "syntax" to "gbnf" or "w3c"')
    return None


def _w3c_doubt(text: str) -> GrammarError | None:
    for piece in _W3C_PIECE.finditer(text):
        if piece[0].startswith(">"):
            return _doubt(piece, 'may end in a repeat or in text; quote the text, or set "syntax" to "w3c"')
        if piece[0].startswith(("'", '"', "[")) and "\\" in piece[0][:-2]:
            return _doubt(
                piece,
                "holds an escape in GBNF, which starts at 'root' and has only double quotes, and a plain "
                'backslash in W3C; write #xA for a line break and #x5C for a backslash, or set "syntax"',
            )
    return None


def _bracket_doubt(
    text: str, pieces: re.Pattern[str], dialect: Dialect, could_be_iso: Callable[[], bool] = lambda: True
) -> GrammarError | None:
    # [ab] and [a-z] are classes even beside rules of those names, as long as the rules have another use.
    used = {name for body in dialect.rules.values() for name in references(body)} | {dialect.start}
    names = {name for name in dialect.rules if name not in used or not _SHORT_CLASS.fullmatch(name)}
    for piece in pieces.finditer(text):
        name = _NAME_FIRST.match(piece[0])
        quoted = _QUOTED_FIRST.fullmatch(piece[0]) and not _QUOTES_ONLY.fullmatch(piece[0])
        is_repeated = text.startswith(("*", "+"), piece.end())  # which no optional part needs
        if (name and name[1] in names) or (
            quoted
            and (_is_optional_part(piece[0], set(dialect.rules)) or (not is_repeated and could_be_iso()))
        ):
            advice = f'write (...)? for an optional part, or set "syntax" to "{dialect.syntax}" or "iso"'
            return _doubt(piece, f"may be a class of characters or an optional part; {advice}")
    return None


def _is_optional_part(piece: str, names: set[str]) -> bool:
    """Whether nobody would write it for a class: it holds a sign, options, or text and then a rule."""
    after_text = re.findall(r"[\w-]+", re.sub(_STRING, " ", piece))
    return bool(_SIGN_OR_OPTIONS.fullmatch(piece)) or not names.isdisjoint(after_text)


def _doubt(piece: re.Match[str], message: str) -> GrammarError:
    text, at = piece.string, piece.start()
    line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
    return GrammarError(f"line {line}, column {column}: {brief(piece[0], 30)} {message}")
