"""Splits MSL into tokens that can be edited in place, so that every line keeps its number."""

import dataclasses
import re

_TOKEN = re.compile(
    r"""(?P<before>(?:\s|\\\n|//(?:\\\n|[^\n])*|/\*.*?\*/)*)
        (?P<text>"(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
        | \.?\d(?:[eEpP][-+]|'\w|[\w.])* | \w+
        | <<= | >>= | :: | -> | && | \|\| | \#\# | << | [-+*/%&|^<=!]= | . | \Z)""",
    re.DOTALL | re.VERBOSE,
)
_HIDDEN_NEWLINES = re.compile(r"\\\n|/\*.*?\*/", re.DOTALL)
OPENERS, CLOSERS = ("(", "[", "{"), (")", "]", "}")


@dataclasses.dataclass
class Token:
    before: str  # white space and comments
    text: str  # the original text
    output: str  # the text to emit, after edits

    def prepend(self, text: str) -> None:
        self.output = text + self.output

    def append(self, text: str) -> None:
        self.output += text


class Code:
    """A sequence of tokens: those outside all preprocessor directives, or those of one."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.words = [token.text for token in tokens]
        self.partner: dict[int, int] = {}  # the index of the bracket that matches each bracket
        self.parent: list[int] = []  # the innermost open bracket around each token, or -1
        self.is_balanced = True
        open_: list[int] = []
        for i, word in enumerate(self.words):
            if word in CLOSERS:
                if open_ and OPENERS[CLOSERS.index(word)] == self.words[open_[-1]]:
                    self.partner[i] = open_.pop()
                    self.partner[self.partner[i]] = i
                else:
                    self.is_balanced = False
            self.parent.append(open_[-1] if open_ else -1)
            if word in OPENERS:
                open_.append(i)
        self.is_balanced &= not open_

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, i: int) -> str:
        """Returns "" for an index out of range, so that callers can look ahead freely."""
        return self.words[i] if 0 <= i < len(self) else ""

    def after(self, i: int) -> int:
        """Returns the index of the next token, skipping any brackets that open at `i`."""
        return max(i, self.partner.get(i, i)) + 1

    def after_template_arguments(self, i: int) -> int:
        """Returns the index after the `<...>` that opens at `i`, or `i` if none seems to."""
        depth, j = 0, i
        while self[i] == "<" and self[j] not in ("", ";", "?", "&&", "||", "{", *CLOSERS):
            depth += (self[j] == "<") - (self[j] == ">")
            j = self.after(j)
            if depth == 0:
                return j
        return i

    def statement_start(self, i: int) -> int:
        while self[i - 1] not in ("", ";", "}") and i - 1 != self.parent[i]:
            i = min(i - 1, self.partner.get(i - 1, i))
        return i


class TokenizedSource:
    """A whole source text, split into its code, its directives and its macros' bodies."""

    def __init__(self, text: str) -> None:
        self._tokens = [Token(m["before"], m["text"], m["text"]) for m in _TOKEN.finditer(text)]
        code: list[Token] = []
        directives: list[list[Token]] = []
        current = code
        for i, token in enumerate(self._tokens):
            if i == 0 or "\n" in _HIDDEN_NEWLINES.sub("", token.before):
                current = code
                if token.text == "#":
                    directives.append(current := [])
            current.append(token)
        self.code = Code(code)
        self.directives = [Code(tokens) for tokens in directives]
        self.macros: list[tuple[str, Code]] = []
        for directive in self.directives:
            if directive[1] == "define":
                takes_arguments = directive[3] == "(" and not directive.tokens[3].before
                start = directive.after(3) if takes_arguments else 3
                self.macros.append((directive[2], Code(directive.tokens[start:])))

    @property
    def pieces(self) -> list[Code]:
        return [self.code, *(body for _, body in self.macros)]

    @property
    def words(self) -> set[str]:
        return {token.text for token in self._tokens}

    def __str__(self) -> str:
        return "".join(token.before + token.output for token in self._tokens)
