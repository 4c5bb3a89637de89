"""Runs the Python blocks of a page from top to bottom: `python tests/support/run_page.py PAGE`.

A block is left out if the line above it is `<!-- not run: reason -->`. If a text block that starts
like `ValueError: ...` follows it directly, it must raise that error, in those words.
"""

import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*).*\n(?P<body>(?:.*\n)*?) *```$", re.M)
_NOT_RUN = re.compile(r"<!-- not run: .+ -->\s*\Z")
_ERROR = re.compile(r"\s*```text\n(\w+Error: (?s:.*?))```")


class Block(NamedTuple):
    line: int
    code: str
    error: str | None


def _one_line(text):
    return " ".join(text.split())


def python_blocks(text):
    for match in FENCED.finditer(text):
        if match["language"] in ("python", "py") and not _NOT_RUN.search(text, 0, match.start()):
            error = _ERROR.match(text, match.end())
            line = text.count("\n", 0, match.start("body"))
            yield Block(line, textwrap.dedent(match["body"]), error and _one_line(error[1]))


def run(page):
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page.read_text("utf-8")):
        # Padded, so that a traceback shows the page's own lines.
        code = compile("\n" * block.line + block.code, str(page), "exec")
        raised = None
        try:
            exec(code, namespace)
        except Exception as error:
            if block.error is None:
                raise
            raised = _one_line(f"{type(error).__name__}: {error}")
        if raised != block.error:
            sys.exit(f"{page}:{block.line}: expected\n  {block.error}\nbut got\n  {raised}")


if __name__ == "__main__":
    # A page may import only what its reader can, which leaves out the tests' own modules.
    sys.path[0] = ""
    run(Path(sys.argv[1]))
