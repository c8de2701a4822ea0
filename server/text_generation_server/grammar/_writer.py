"""Writes a layout in llguidance's syntax."""

from ._expr import EMPTY, NOTHING, Alt, Expr, Meet, Ref, Repeat, children, is_plain, quantifier, to_regex
from ._layout import Layout


def write(layout: Layout) -> str:
    return _Writer(layout).write()


class _Writer:
    """Nodes become numbered symbols and text an escaped regex, so nothing of a client's is syntax."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._symbols: dict[tuple[Expr, bool], str] = {}
        self._pending: list[tuple[Expr, bool]] = []

    def write(self) -> str:
        lines = [f"start: {self._symbol(Ref(self._layout.start), False)}"]
        while self._pending:
            expr, lexical = self._pending.pop()
            lines.append(f"{self._symbols[expr, lexical]}: {self._definition(expr, lexical)}")
        return "\n".join(lines)

    def _symbol(self, expr: Expr, lexical: bool) -> str:
        if isinstance(expr, Ref):
            lexical = expr.name in self._layout.terminals
            expr = (self._layout.terminals if lexical else self._layout.rules)[expr.name]
        if (expr, lexical) not in self._symbols:
            self._symbols[expr, lexical] = f"{'T' if lexical else 'r'}{len(self._symbols)}"
            self._pending.append((expr, lexical))
        return self._symbols[expr, lexical]

    def _definition(self, expr: Expr, lexical: bool) -> str:
        if isinstance(expr, Ref):
            return self._symbol(expr, lexical)
        if expr is EMPTY:
            return '""'
        if expr is NOTHING or (lexical and is_plain(expr)):
            return f"/{to_regex(expr)}/"
        parts = [self._symbol(child, lexical) for child in children(expr)]
        if isinstance(expr, Meet):
            return " & ".join(part if i < len(expr.keep) else f"~{part}" for i, part in enumerate(parts))
        if isinstance(expr, Repeat):
            return parts[0] + quantifier(expr)
        return (" | " if isinstance(expr, Alt) else " ").join(parts)
