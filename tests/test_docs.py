"""The manual's code runs, and its links lead somewhere."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import run_page

import jaxmps

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_CODE = [page for page in PAGES if any(run_page.python_blocks(page.read_text("utf-8")))]


def run(page, directory):
    command = [sys.executable, run_page.__file__, page]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)


def prose(page):
    return run_page.FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """The anchors that GitHub derives from the headings."""
    headings = re.findall(r"^#+ +(.*)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            has_anchor = anchor and target.suffix == ".md"
            if not target.exists() or (has_anchor and anchor not in anchors(target)):
                broken.append(link)
    return broken


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
@pytest.mark.slow
def test_code_blocks_run(page, tmp_path):
    result = run(page, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/accelerate.md"])
def test_the_manual_shows_what_explain_prints(page, tmp_path):
    blocks = [*run_page.FENCED.finditer((ROOT / page).read_text("utf-8"))]
    ((program, shown),) = [
        (first["body"], second["body"])
        for first, second in itertools.pairwise(blocks)
        if "jaxmps.explain(" in first["body"]
    ]
    (tmp_path / "train.py").write_text(program)
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu", "JAXMPS_BACKEND": ""}
    command = [sys.executable, "train.py"]
    assert subprocess.check_output(command, cwd=tmp_path, env=on_cpu, text=True) == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert broken_links(page) == []


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("```python\nx = 0\n```\n\n```python\n1 / x\n```\n", 'page.md", line 6'),
        ("```python\npass\n```\n```text\nValueError: no\n```\n", "but got\n  None"),
        ("```python\n{}[1]\n```\n```text\nKeyError: 2\n```\n", "but got\n  KeyError: 1"),
    ],
)
def test_a_wrong_page_fails(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    result = run(tmp_path / "page.md", tmp_path)
    assert result.returncode != 0 and complaint in result.stderr


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b.c`\n[1](#a-bc) [2](page.md#d) [3](other.md) [4](https://example.org)")
    assert broken_links(page) == ["page.md#d", "other.md"]


def test_the_api_reference_lists_every_function():
    listed = re.findall(r"^::: jaxmps\.(\w+)$", (ROOT / "docs/api/functions.md").read_text(), re.M)
    assert set(listed) >= set(jaxmps.__all__)
