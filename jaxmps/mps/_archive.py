"""The saved file: a ZIP archive of a JSON manifest and .npy arrays. docs/mps.md specifies it.

Every version ever written must stay readable; tests/data holds a file of each.
"""

import io
import json
import os
import pathlib
import secrets
import shutil
import zipfile
import zlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._checks import Checker

FORMAT = "jaxmps.mps"
VERSION = 1
_MANIFEST = "jaxmps.json"
_ZIP_START = b"PK\x03\x04"
_FIRST_NAME_OFFSET = 30

# What zipfile, json and NumPy raise on bytes that make no sense, and what a wrong manifest does.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    AttributeError,
    EOFError,
    KeyError,
    MemoryError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Record(NamedTuple):
    """One data source."""

    name: str | None  # None if it was saved alone
    kind: str
    settings: dict[str, object]
    has_optimizer: bool
    arrays: dict[str, np.ndarray]


def _stored_type(dtype: np.dtype) -> np.dtype:
    """.npy has no name for bfloat16, so such a type is stored as unsigned integers of its width."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")


def _as_npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array.view(_stored_type(array.dtype)), allow_pickle=False)
    return buffer.getvalue()


def _encode(records: list[Record]) -> bytes:
    members: dict[str, bytes] = {}
    entries = []
    for record in records:
        arrays = {}
        for path, array in record.arrays.items():
            member = f"{len(members)}.npy"
            members[member] = _as_npy(array)
            arrays[path] = dict(file=member, dtype=array.dtype.name)
        entries.append(record._asdict() | dict(arrays=arrays))
    manifest = json.dumps(dict(format=FORMAT, version=VERSION, data_sources=entries), indent=1)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in ({_MANIFEST: manifest.encode()} | members).items():
            # A bare ZipInfo has a fixed date, so that equal sources give equal files.
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def write(path: str | os.PathLike[str], records: list[Record]) -> None:
    """Whatever happens, `path` holds either its old content or all of the new."""
    content = _encode(records)
    target = pathlib.Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"jaxmps.mps.save: the folder {target.parent} does not exist")
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _array(archive: zipfile.ZipFile, entry: dict[str, str]) -> np.ndarray:
    # Reading a whole member checks its CRC.
    stored = np.lib.format.read_array(io.BytesIO(archive.read(entry["file"])), allow_pickle=False)
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    dtype = jnp.dtype(entry["dtype"])
    if stored.dtype != _stored_type(dtype):
        raise ValueError(f"{entry['file']} holds {stored.dtype}, not {dtype}")
    return stored.view(dtype)


def _record(archive: zipfile.ZipFile, entry: dict[str, Any]) -> Record:
    for field, kind in dict(name=str | None, kind=str, settings=dict, has_optimizer=bool).items():
        if not isinstance(entry[field], kind):
            raise TypeError(f"a data source's {field} is {entry[field]!r}")
    arrays = {path: _array(archive, array) for path, array in entry["arrays"].items()}
    return Record(entry["name"], entry["kind"], entry["settings"], entry["has_optimizer"], arrays)


def _starts_like_ours(content: bytes) -> bool:
    first_name = content[_FIRST_NAME_OFFSET : _FIRST_NAME_OFFSET + len(_MANIFEST)]
    return _ZIP_START.startswith(content[:4]) and _MANIFEST.encode().startswith(first_name)


def read(check: Checker, path: str | os.PathLike[str]) -> list[Record]:
    content = pathlib.Path(path).read_bytes()
    is_ours = _starts_like_ours(content)
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        is_ours = is_ours or _MANIFEST in archive.namelist()
        manifest = json.loads(archive.read(_MANIFEST))
        is_ours = manifest["format"] == FORMAT
        version = manifest["version"]
        if not is_ours or type(version) is not int or version < 1:
            raise ValueError(f"its version is {version!r}")
        if version <= VERSION:
            records = [_record(archive, entry) for entry in manifest["data_sources"]]
            names = [record.name for record in records]
            if len(set(names)) != len(names) or (None in names and len(names) > 1):
                raise ValueError(f"its data sources have the names {names}")
            return records
    except _DAMAGE as error:
        if is_ours:
            raise check.value_error(
                f"{path} is truncated or damaged: it has {len(content)} bytes, and reading them "
                f"gave {type(error).__name__}: {error}"
            ) from None
        raise check.value_error(
            f"{path} is not a file that jaxmps.mps.save wrote; it starts with {content[:16]!r}"
        ) from None
    raise check.value_error(
        f"{path} has format version {version}, from a newer jaxmps; this one reads up to version "
        f"{VERSION}. Upgrade jaxmps."
    )
