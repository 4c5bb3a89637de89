"""Adds the README, the changelog and the examples to the site, and points links at them."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = {"index.md": readme.replace("](docs/", "](").replace("](examples)", "](examples.md)")}
    pages["CHANGELOG.md"] = (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    pages["examples.md"] = "# Examples\n" + "".join(
        f"\n## {path.name} {{#{path.stem}}}\n\n````python\n{path.read_text('utf-8')}````\n"
        for path in sorted(ROOT.glob("examples/*.py"))
    )
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples.md#\1)", markdown)
