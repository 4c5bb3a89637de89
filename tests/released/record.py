"""Records what a release promises: `python tests/released/record.py COMMIT`.

Run it once, with that commit installed and its manual checked out.
It writes tests/data/COMMIT, which is never written again.
"""

import functools
import json
import pickle
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
from jax import export

TESTS = Path(__file__).parent.parent
sys.path[0] = str(TESTS)

from apple.mock_metal import MockMetal, install  # noqa: E402

from released import interface, layers, objects  # noqa: E402
from released.programs import PROGRAMS, draw, results  # noqa: E402


def exported(program, backend):
    shapes = program.shapes
    if program.any_batch:
        (batch,) = export.symbolic_shape("batch")
        shapes = [(batch, *shape[1:]) if len(shape) > 1 else shape for shape in shapes]
    with jax.enable_x64(program.dtype == "float64"):
        return export.export(
            jax.jit(functools.partial(program.function, backend=backend)),
            platforms=["cuda" if backend == "cuda" else "cpu"],
            disabled_checks=[export.DisabledSafetyCheck.custom_call(f"jaxmps_{backend}")],
        )(*(jax.ShapeDtypeStruct(shape, program.dtype) for shape in shapes)).serialize(vjp_order=1)


def record_exports(folder):
    """Expected results are the reference's in float64, so that they serve every backend."""
    arrays = {}
    with zipfile.ZipFile(folder / "exports.zip", "x", zipfile.ZIP_DEFLATED) as archive:
        for name, program in PROGRAMS.items():
            for backend in program.backends:
                archive.writestr(f"{backend}/{name}", bytes(exported(program, backend)))
            with jax.enable_x64(True):
                arguments, cotangent = draw(program, name)
                reference = functools.partial(program.function, backend="reference")
                expected = results(reference, arguments, cotangent)
            arrays[f"{name}/cotangent"] = cotangent
            arrays |= {f"{name}/argument/{i}": a for i, a in enumerate(arguments)}
            arrays |= {f"{name}/result/{i}": np.asarray(a) for i, a in enumerate(expected)}
    np.savez_compressed(folder / "exports.npz", **arrays)


def write_json(path, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(commit):
    # An export would otherwise hold the paths of this machine's files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    folder = TESTS / "data" / commit
    folder.mkdir()
    samples = objects.build()
    write_json(folder / "interface.json", interface.documented(interface.describe(samples)))
    (folder / "names.pickle").write_bytes(pickle.dumps(interface.public_objects()))
    (folder / "layers.pickle").write_bytes(pickle.dumps(layers.build()))
    (folder / "objects.pickle").write_bytes(pickle.dumps(samples))
    write_json(folder / "objects.json", objects.attributes(samples))
    np.savez_compressed(folder / "objects.npz", **objects.use(samples))
    install(MockMetal())
    record_exports(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
