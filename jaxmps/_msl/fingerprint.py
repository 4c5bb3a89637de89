"""Hashes every input of the native build. The build runs this as a script."""

import hashlib
import sys
from pathlib import Path

_INPUTS = [
    *(f"native/**/[!.]*.{suffix}" for suffix in ("h", "cc", "metal")),
    "native/**/metal_stdlib",
    "jaxmps/_msl/[!.]*.py",
]


def fingerprint(checkout: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _INPUTS for path in checkout.glob(pattern)):
        digest.update(f"{path.relative_to(checkout).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


if __name__ == "__main__":
    print(fingerprint(Path(sys.argv[1])))
