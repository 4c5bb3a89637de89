"""The Markdown tables of `python -m jaxmps`."""


class Table:
    """Prints each row as it comes, so that a crash shows how far the run got."""

    def __init__(self, caption: str, **widths: int) -> None:
        self._widths = list(widths.values())
        print(f"\n{caption}\n")
        self.row(*(title.replace("_", " ") for title in widths))
        self.row(*("-" * width for width in self._widths))

    def row(self, *cells: str) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3f}"
