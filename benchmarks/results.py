"""Raw results, as they are kept in benchmarks/results/."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Self

import jax

# "workload" is the row's label, and "ran" says whether jaxmps ran kernels or plain JAX. The other
# values are milliseconds or MiB.
Row = dict[str, str | float]

PUBLISHED = Path(__file__).parent / "results"

# Ends the name of a step's time that includes the optimiser's update.
WITH_UPDATE = " + AdamW"

KERNELS, PLAIN_JAX = "kernels", "plain JAX"


def _processor() -> str:
    if (device := jax.devices()[0].device_kind) != "cpu":
        return str(device)
    listing = Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    wide = ", with AVX-512" if "avx512f" in text else ""
    return f"{os.cpu_count()} cores of {name[1] if name else platform.machine()}{wide}"


@dataclasses.dataclass
class Results:
    machine: str
    software: str
    suites: dict[str, list[Row]]

    @classmethod
    def of_this_machine(cls) -> Self:
        installed = (importlib.metadata.distributions(name=name) for name in ("jax", "torch"))
        versions = [f"{d.name} {d.version}" for found in installed for d in [*found][:1]]
        return cls(_processor(), ", ".join(versions), {})

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text("utf-8")))

    def continue_from(self, path: Path) -> None:
        """Keeps the suites that the file already has, so that a run can replace only some."""
        earlier = self.read(path)
        if (earlier.machine, earlier.software) != (self.machine, self.software):
            raise SystemExit(
                f"{path} has results of {earlier.machine} ({earlier.software}), and this is "
                f"{self.machine} ({self.software}). Remove it, or name another file."
            )
        self.suites = earlier.suites | self.suites

    def write(self, path: Path) -> None:
        """Writes one row per line, which keeps diffs readable."""

        def line(row: Row) -> str:
            rounded = {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in row.items()}
            return f"  {json.dumps(rounded, ensure_ascii=False)}"

        suites = (
            f' "{name}": [\n' + ",\n".join(map(line, rows)) + "\n ]"
            for name, rows in sorted(self.suites.items())
        )
        head = json.dumps(dataclasses.asdict(self) | {"suites": {}}).removesuffix("}}")
        path.write_text(head + "\n" + ",\n".join(suites) + "\n}}\n", "utf-8")
