"""The part of `python -m jaxmps` about plugins that give JAX an Apple GPU device."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Iterator

import jax

from .._backends import choice
from .._backends.backend import REFERENCE, devices_on
from .._backends.mps import MPS
from .cases import CHANNELS, SIDE, Case, all_cases
from .report import Table, measure
from .trial import Trial

# By JAX's name for the platform.
_OTHER_PLUGINS = {"mtl": "jax-graft", "metal": "metaljax", "METAL": "jax-metal"}


@dataclasses.dataclass(frozen=True)
class Plugin:
    package: str
    device: jax.Device

    @property
    def title(self) -> str:
        versions = [d.version for d in importlib.metadata.distributions(name=self.package)]
        return " ".join([self.package, *versions[:1]])

    def routes(self) -> Iterator[str]:
        """What a call that names no backend gets there, and why."""
        if self.device not in MPS.jax_devices():
            yield "Calls run as plain JAX, because this plugin has no way to run a kernel."
        elif reason := choice.why_no_plugin_kernels():
            yield f"Calls run as plain JAX, because {reason}."
            reason = choice.why_no_plugin_norms()
            yield f"Layer and RMS norm {'do not ' * bool(reason)}use the plugin's fused calls" + (
                f", because {reason}." if reason else "."
            )
        else:
            yield "Calls run jaxmps's kernels: the plugin has the call, and it passed the check."


def find_plugins() -> list[Plugin]:
    packages = {MPS.platform: "jax-mps"} | _OTHER_PLUGINS
    return [Plugin(p, device) for name, p in packages.items() for device in devices_on(name)[:1]]


def _as_usual(case: Case, *arrays: jax.Array, backend: str | None) -> jax.Array:
    assert case.usual
    return case.usual(*arrays)


def check_plugin(plugin: Plugin, batch: int) -> list[str]:
    """Prints a row for each case, and returns what went wrong."""
    print(f"\nOn the device of {plugin.title}:", *plugin.routes())
    table = Table(
        f"Forward and backward there, on {batch}x{SIDE}x{SIDE}x{CHANNELS} arrays: as jaxmps "
        "chooses, with the reference backend, and by the formulas of flax and optax.",
        case=35,
        error=7,
        ms=9,
        plain_error=11,
        plain_ms=9,
        flax_error=10,
        flax_ms=9,
        result=8,
    )
    failures = []
    for case in all_cases(batch):
        trial = Trial(case)
        ours = {name: measure(trial, name, plugin.device) for name in (None, REFERENCE.name)}
        cells = [cell for outcome in ours.values() for cell in outcome.cells]
        if case.usual:
            usual = trial.of(functools.partial(_as_usual, case))
            cells += measure(usual, None, plugin.device).cells
        wrong = {name: outcome for name, outcome in ours.items() if outcome.result != "ok"}
        result = next((outcome.result for outcome in wrong.values()), "ok")
        table.row(case.name, *cells, *[""] * (6 - len(cells)), result)
        failures += [
            f"{case.name} on {plugin.package}, with backend={name!r}: {outcome.reason}"
            for name, outcome in wrong.items()
        ]
    return failures
