"""Makes the lanes of a SIMD group reconverge after a branch, as they do on an Apple GPU.

A SIMD function acts on the lanes that took the same path to it. The CPU's fibers have no
reconvergence, and CUDA guarantees none. So wherever branches that contain a SIMD call merge, this
module inserts a numbered *join*, `compat::join(n)`. At run time, lanes wait at joins while others
are in SIMD calls, and the lanes at the lowest number continue first. Numbers increase through a
function, and a callee's numbers are lower than its caller's.
"""

import dataclasses
import re
from collections.abc import Iterator

from .tokens import CLOSERS, Code, TokenizedSource

SIMD_FUNCTION = re.compile(
    r"simdgroup_(|barrier|load|store|multiply|multiply_accumulate)"
    r"|(simd|quad)_(|sum|product|min|max|and|or|xor|all|any|ballot|is_first"
    r"|active_threads_mask|(prefix|broadcast|shuffle)\w*)"
)
_CONTROL = ("if", "for", "while", "do", "switch")
_AFTER_PARAMETERS = ("const", "thread", "device", "constant", "threadgroup", "mutable", "noexcept")


@dataclasses.dataclass(frozen=True)
class _Function:
    """A function, lambda or macro."""

    name: str | None  # None if its calls do not name it, as with an operator
    code: Code
    start: int
    end: int
    is_macro: bool = False

    @property
    def words(self) -> list[str]:
        return self.code.words[self.start : self.end]

    @property
    def specifiers(self) -> list[str]:
        return self.code.words[self.code.statement_start(self.start) : self.start]


def add_joins(text: TokenizedSource) -> None:
    calls = {word for word in text.words if SIMD_FUNCTION.fullmatch(word)}
    if not calls:
        return
    if not text.code.is_balanced:
        text.code.tokens[-1].append("\n#error brackets must balance, across #if branches too\n")
        return
    functions = [_Function(name, body, 0, len(body), True) for name, body in text.macros]
    functions += _functions(text.code)
    # A function that contains a SIMD call counts as one too. "(" stands for a call of unknown name.
    while more := {f.name or "(" for f in functions if calls.intersection(f.words)} - calls:
        calls |= more
    inner = [f for f in functions if calls.intersection(f.words)]
    outermost = [
        f
        for f in inner
        if not any(g.code is f.code and g.start < f.start < g.end for g in inner)
        and (f.is_macro or "constexpr" not in f.specifiers)
    ]
    first = 0
    for function in _callees_first(outermost):
        joins = _Joins(function.code, calls, {name for name, _ in text.macros})
        joins.add_to(function)
        for nested in inner:
            if nested.code is function.code and function.start <= nested.start < function.end:
                joins.add_on_exit(nested)
        first = joins.write(first)


def _functions(code: Code) -> Iterator[_Function]:
    for brace, word in enumerate(code.words):
        if word != "{":
            continue
        head = range(code.statement_start(brace), brace)
        arrows = [i for i in head if code[i] == "->" and code.parent[i] == code.parent[brace]]
        close = (arrows[-1] if arrows else brace) - 1
        while code[close] in _AFTER_PARAMETERS:
            close -= 1
        if code[close] not in (")", "]"):
            continue
        name = code.partner[close] - 1
        if code[name] in (*_CONTROL, "constexpr"):
            continue
        if code[close] == "]" and (code[name].isidentifier() or code[name] == "]"):
            continue  # an array's initialiser
        if code[name] == ">":
            name = next((i - 1 for i in head if code.after_template_arguments(i) == name + 1), name)
        is_named = code[name].isidentifier() and code[name - 1] not in (":", ",", "operator")
        yield _Function(code[name] if is_named else None, code, brace, code.partner[brace])


def _callees_first(functions: list[_Function]) -> list[_Function]:
    ordered: list[_Function] = []
    seen: set[_Function] = set()

    def visit(function: _Function) -> None:
        if function not in seen:
            seen.add(function)
            words = {*function.words} - {function.name}
            for callee in functions:
                if callee.name in words:
                    visit(callee)
            ordered.append(function)

    for function in functions:
        visit(function)
    return ordered


@dataclasses.dataclass(frozen=True)
class _Edit:
    token: int
    text: str  # `#` stands for the join's number
    rank: int  # joins are numbered in the order of this token index
    goes_before: bool


class _Joins:
    """Collects the joins to insert into one function."""

    def __init__(self, code: Code, calls: set[str], macros: set[str]) -> None:
        self.code = code
        self.macros = macros
        self.calls = calls
        self._edits: list[_Edit] = []

    def write(self, first: int) -> int:
        """Numbers the joins from `first`, and returns the next number."""
        order = sorted(range(len(self._edits)), key=lambda i: self._edits[i].rank)
        numbers = {i: number for number, i in enumerate(order, first)}
        for i, edit in enumerate(self._edits):
            token = self.code.tokens[edit.token]
            write = token.prepend if edit.goes_before else token.append
            write(edit.text.replace("#", str(numbers[i])))
        return first + len(self._edits)

    def _add(self, token: int, text: str, rank: int | None = None, before: bool = False) -> None:
        self._edits.append(_Edit(token, text, token if rank is None else rank, before))

    def _has_call(self, start: int, end: int) -> bool:
        return not self.calls.isdisjoint(self.code.words[start : end + 1])

    def add_on_exit(self, function: _Function) -> None:
        """Adds a join on return. The kernel needs none, as nothing waits for a finished thread."""
        if not function.is_macro and "kernel" not in function.specifiers:
            self._add(function.start, " compat::JoinOnExit jaxmps_exit{#};", function.end)

    def add_to(self, function: _Function) -> None:
        code = self.code
        closing_whiles = {
            self._end(i + 1) + 1 for i in range(function.start, function.end) if code[i] == "do"
        }
        if self._branches_in_expression(function):
            for i in reversed(range(function.start, function.end)):
                if code[i] in self.calls and code[i].isidentifier() and code[i] not in self.macros:
                    self._add_to_call(i)
        # Inner statements go first, so that their edits come first when several end on one token.
        for i in reversed(range(function.start, function.end)):
            if code[i] not in _CONTROL or i in closing_whiles:
                continue
            # A macro may leave its last semicolon to the caller.
            if self._has_call(i, end := self._end(i)) and end < len(code):
                self._add_to_statement(i, end)

    def _branches_in_expression(self, function: _Function) -> bool:
        """Whether a call follows `?`, `&&` or `||` in one expression."""
        code = self.code
        for i in range(function.start, function.end):
            if code[i] in ("?", "&&", "||"):
                end = i
                while code[end] not in ("", ";", *CLOSERS):
                    end = code.after(end)
                if self._has_call(i, end - 1):
                    return True
        return False

    def _head_end(self, i: int) -> int:
        """Returns the last token before the body of the control statement at `i`."""
        if self.code[i] == "do":
            return i
        return self.code.after(i + 1 + (self.code[i + 1] == "constexpr")) - 1

    def _end(self, i: int) -> int:
        """Returns the last token of the statement that starts at `i`."""
        code = self.code
        if code[i] == "{":
            return code.after(i) - 1
        # A macro such as UNROLL may stand before a loop.
        while code[i] not in ("", ";", *_CONTROL, *CLOSERS):
            i = code.after(i)
        if code[i] not in _CONTROL:
            return i
        end = self._end(self._head_end(i) + 1)
        if code[i] == "do":
            return code.after(end + 2)
        return self._end(end + 2) if code[i] == "if" and code[end + 1] == "else" else end

    def _add_to_statement(self, i: int, end: int) -> None:
        code = self.code
        head = self._head_end(i)
        body_end = self._end(head + 1)
        self._add(head, " {")
        self._add(body_end, " }")
        if code[i] == "switch":
            for label in range(head, end):
                if code[label] in ("case", "default") and ":" in code.words[label:end]:
                    self._add(code.words.index(":", label), " compat::join(#);")
        elif code[i] == "if":
            if end != body_end:
                self._add(body_end + 1, " { compat::join(#);")
                self._add(end, " }")
        else:
            self._add_to_loop(i, head, body_end)
        self._add(end, " compat::join(#);")

    def _add_to_loop(self, i: int, head: int, body_end: int) -> None:
        """Puts the join in the loop's header or condition, so that `continue` cannot skip it."""
        code = self.code
        if code[i] == "do":
            self._add(body_end + 2, "compat::join(#), ", body_end)
        elif code[i] == "while":
            code.tokens[i].output = "for"
            self._add(i + 1, "; ")
            self._add(head - 1, "; compat::join(#)", body_end)
        elif clauses := [j for j in range(i, head) if code[j] == ";" and code.parent[j] == i + 1]:
            comma = "" if clauses[-1] == head - 1 else ","
            self._add(clauses[-1], f" compat::join(#){comma}", body_end)
        else:
            self._add(head, " compat::JoinOnExit jaxmps_round{#};", body_end)

    def _add_to_call(self, name: int) -> None:
        """Adds a join before a call, for lanes that `?:`, `&&` or `||` made skip the previous one.

        This is not used for macros, which need not expand to an expression.
        """
        code = self.code
        arguments = code.after_template_arguments(name + 1)
        start = name
        while code[start - 1] in ("::", ".", "->") and code[start - 2].isidentifier():
            start -= 2
        before = code[start - 1]
        is_declaration = before.isidentifier() and before not in ("return", "else", "do")
        if code[arguments] == "(" and not is_declaration and before not in ("::", ".", "->", "##"):
            close = code.after(arguments) - 1
            self._add(start, "(compat::join(#), ", before=True)
            self._add(close, ")")
