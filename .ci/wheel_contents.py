"""Checks that a wheel holds all of the package and nothing else: `wheel_contents.py WHEEL`."""

import re
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Where each folder of the checkout goes in the wheel.
COPIED = {"jaxmps": "jaxmps", "native/kernels": "jaxmps/kernels", "native/compat": "jaxmps/compat"}
BUILT = [
    r"jaxmps/_native\.[\w.-]+",
    r"jaxmps/fingerprint",
    r"jaxmps/host-kernels/simulator\.so",
    r"jaxmps/host-kernels/(baseline|avx2|avx512|neon)\.so",
    r"jaxmps-[^/]+\.dist-info/.+",
]


def problems(names: set[str]) -> list[str]:
    copied = {"jaxmps/py.typed"} | {
        f"{target}/{path.relative_to(ROOT / source).as_posix()}"
        for source, target in COPIED.items()
        for path in (ROOT / source).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    built = {pattern: {n for n in names if re.fullmatch(pattern, n)} for pattern in BUILT}
    missing = sorted(copied - names) + [pattern for pattern, found in built.items() if not found]
    unexpected = sorted(names.difference(copied, *built.values()))
    return [f"missing: {name}" for name in missing] + [f"unexpected: {n}" for n in unexpected]


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
    if found := problems(names):
        sys.exit("\n".join(found))
    print(f"{len(names)} files, {Path(sys.argv[1]).stat().st_size / 1e6:.1f} MB")
