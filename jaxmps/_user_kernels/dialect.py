"""Translates a user's MSL into C++, by rewriting the constructs in which the two differ.

A construct that cannot be rewritten becomes a compile error on its own line.
"""

import re

from .._msl.translate import to_cxx
from .convergence import add_joins
from .tokens import CLOSERS, Code, TokenizedSource

_FLOAT = re.compile(
    r"((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+|0x[\da-f.]+p[-+]?\d+)(f|h|bf|)", re.IGNORECASE
)
_FLOAT_CONSTANTS = {"INFINITY", "NAN", "FLT_MAX", "FLT_MIN", "MAXFLOAT", "HUGE_VALF"}
_SWIZZLE = re.compile(r"[xyzw]{2,4}|[rgba]{2,4}")
_ASSIGNMENTS = {"=", "<<=", ">>=", *(f"{operator}=" for operator in "-+*/%&|^")}


def user_text_to_cxx(msl: str) -> str:
    """Returns C++ that compiles with native/compat/user, and has the same line numbers."""
    text = TokenizedSource(msl)
    members = {name for code in text.pieces for name in _member_names(code)}
    for directive in text.directives:
        _restrict_include(directive)
    for code in text.pieces:
        for i, word in enumerate(code.words):
            if number := _FLOAT.fullmatch(word.replace("'", "")):
                kind = {"h": "metal::half", "bf": "metal::bfloat"}.get(number[2].lower())
                code.tokens[i].output = f"{kind}({number[1]}f)" if kind else f"{number[1]}f"
            elif word == "constant" and "const" in _words_around(code, i):
                code.tokens[i].output = ""
            elif word == "char" and _is_plain_char(code, i):
                code.tokens[i].output = "compat::Char"
            elif code[i - 1] in (".", "->") and _SWIZZLE.fullmatch(word) and word not in members:
                _rewrite_swizzle(code, i)
        for i, word in enumerate(code.words):
            if word == "threadgroup":
                _rewrite_threadgroup_variables(code, i)
            elif word == "?":
                _widen_conditional(code, i)
    add_joins(text)
    return to_cxx(str(text))


def _restrict_include(directive: Code) -> None:
    if directive[1] != "include":
        return
    for token in directive.tokens:
        token.output = ""
    if not re.match(r'[<"]metal_', directive[2] + directive[3]):
        directive.tokens[0].output = "#error only Metal's own headers can be included"


def _words_around(code: Code, i: int) -> set[str]:
    """Returns the identifiers adjacent to token `i`, which are the rest of its declaration."""
    words = set()
    for step in (-1, 1):
        j = i + step
        while code[j].isidentifier() or code[j] == "::":
            words.add(code[j])
            j += step
    return words


def _is_plain_char(code: Code, i: int) -> bool:
    return not {"signed", "unsigned"} & _words_around(code, i)


def _member_names(code: Code) -> list[str]:
    """Returns the members of the user's structs whose names look like swizzles, such as `xy`."""
    return [
        word
        for i, word in enumerate(code.words)
        if _SWIZZLE.fullmatch(word)
        and code[i - 1] not in (".", "->")
        and code[body := code.parent[i]] == "{"
        and code[body - 1] not in (")", "const", "thread")
        and {"struct", "class", "union"} & {*code.words[code.statement_start(body) : body]}
    ]


def _rewrite_swizzle(code: Code, i: int) -> None:
    components = ", ".join(str("xyzwrgba".index(letter) % 4) for letter in code[i])
    method = "swizzle_target" if code[i + 1] in _ASSIGNMENTS else "swizzle"
    code.tokens[i].output = f"template {method}<{components}>()"


def _rewrite_threadgroup_variables(code: Code, i: int) -> None:
    """`threadgroup float a[4], b;` asks for shared memory; a pointer or reference does not."""
    if code[code.parent[i]] == "(":
        return
    names: list[int] = []
    pointers: list[int] = []
    j = i + 1
    while code[j] not in ("", ";", "=", "{", ">", *CLOSERS):
        if code[j] in ("*", "&") or (code[j] == "(" and code[j + 1] in ("*", "&")):
            pointers.append(j)
        elif code[j].isidentifier() and code[j + 1] in ("[", ",", ";", ""):
            names.append(j)
        j = max(code.after_template_arguments(j), code.after(j))
    if pointers and len(names) <= len(pointers) and all(name > pointers[0] for name in names):
        return
    if code[j] == "{" and j == i + 1:  # it qualifies a member function
        return
    start = code.statement_start(i)
    is_variable = names and names[0] > start + 1 and not pointers and code[j] in (";", "")
    if not is_variable or {"typedef", "using"} & {*code.words[start:i]}:
        code.tokens[i].output = "jaxmps_cannot_translate_this_use_of_threadgroup"
        return
    holder = f"jaxmps_holder_{i}"
    for token in code.tokens[start : names[0]]:
        if token.text == "static":
            token.output = ""
    code.tokens[start].prepend(f"struct {holder} {{ ")
    variables = "; ".join(f"JAXMPS_THREADGROUP({holder}, {code[name]})" for name in names)
    code.tokens[j - 1].append(f"; }}; {variables}")


def _widen_conditional(code: Code, question: int) -> None:
    """In `c ? x : 0.0f`, MSL promotes a half x to float, where C++ finds the type ambiguous."""
    colon = _operand_end(code, question + 1)
    if code[colon] != ":":
        return
    arms = [(question + 1, colon), (colon + 1, _operand_end(code, colon + 1))]
    if _is_float_constant(code, *arms[0]):
        arms.reverse()
    start, end = arms[0]
    if start < end and _is_float_constant(code, *arms[1]):
        code.tokens[start - 1].append(" compat::widened(")
        code.tokens[end - 1].append(")")


def _is_float_constant(code: Code, start: int, end: int) -> bool:
    word = "".join(code.words[start:end]).lstrip("+-")
    number = _FLOAT.fullmatch(word)
    return word in _FLOAT_CONSTANTS or bool(number and number[2].lower() in ("", "f"))


def _operand_end(code: Code, i: int) -> int:
    open_conditions = 0
    while code[i] not in ("", ";", ",", *CLOSERS) and (code[i] != ":" or open_conditions):
        open_conditions += (code[i] == "?") - (code[i] == ":")
        end = code.after_template_arguments(i)
        i = end if end > i and code[end] in ("(", "::") else code.after(i)
    return i
