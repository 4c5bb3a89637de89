"""The saved file: a ZIP archive of a JSON manifest and .npy arrays. docs/mps.md specifies it.

Every version of the format must stay readable. tests/data holds a file of each.
"""

import io
import json
import math
import os
import pathlib
import re
import reprlib
import secrets
import shutil
import zipfile
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._checks import Checker

FORMAT = "jaxmps.mps"
VERSION = 1
_MANIFEST = "jaxmps.json"
_ZIP_MAGIC = b"PK\x03\x04"
_FIRST_NAME_OFFSET = 30

# A manifest can list one member many times, so a small file could otherwise fill the memory.
_MIN_DEFAULT_LIMIT = 64 << 20
_DEFAULT_LIMIT_PER_BYTE = 16


class _RefusedError(Exception):
    """The file may be intact, but is not loaded. The message follows the file's path."""


class Record(NamedTuple):
    """One data source, as the file stores it."""

    name: str | None  # None if it was saved alone
    kind: str
    settings: dict[str, object]
    has_optimizer: bool
    arrays: dict[str, np.ndarray]


def holds_numbers(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_


def _stored_type(dtype: np.dtype) -> np.dtype:
    """.npy has no name for bfloat16, so such a type is stored as unsigned integers of its width."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")


def _encode(records: list[Record]) -> bytes:
    members: dict[str, bytes] = {}
    entries = []
    for record in records:
        arrays = {}
        for path, array in record.arrays.items():
            member, npy = f"{len(members)}.npy", io.BytesIO()
            np.save(npy, array.view(_stored_type(array.dtype)), allow_pickle=False)
            members[member] = npy.getvalue()
            arrays[path] = dict(file=member, dtype=array.dtype.name)
        entries.append(record._asdict() | dict(arrays=arrays))
    manifest = json.dumps(dict(format=FORMAT, version=VERSION, data_sources=entries), indent=1)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in ({_MANIFEST: manifest.encode()} | members).items():
            # A bare ZipInfo has a fixed date, so equal data sources give identical files.
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def write(path: str | os.PathLike[str], records: list[Record]) -> None:
    """Replaces the file atomically: after a crash it has either the old content or the new."""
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


def _member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    member = archive.getinfo(name)
    # zipfile cannot bound the memory of every decompressor, and `write` never compresses.
    if member.compress_type != zipfile.ZIP_STORED:
        raise _RefusedError(
            f"was zipped again or is damaged: {name} is compressed, which save never does. Unzip "
            "the file, and zip its contents without compression (`zip -0`)."
        )
    if member.file_size != member.compress_size:
        raise ValueError(f"{name} does not have the size that is stated for it")
    return member


def _read_array(archive: zipfile.ZipFile, name: str, type_name: str) -> np.ndarray:
    # NumPy would evaluate a type name that has commas or parentheses as Python.
    is_plain = re.fullmatch(r"[<>=|]?\w+(\[\w+\])?", type_name)
    if not is_plain or not holds_numbers(dtype := jnp.dtype(type_name)):
        raise ValueError(f"{reprlib.repr(type_name)} is not a numeric type")
    content = archive.read(_member(archive, name))  # checks the CRC
    npy, file = np.lib.format, io.BytesIO(content)
    # The header is checked first, because NumPy allocates whatever shape it claims.
    try:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, stored = read_header(file)
    except Exception as error:
        raise ValueError(f"{name} has a broken header: {error!s:.200}") from None
    size = len(content) - file.tell()
    if min(shape, default=0) < 0 or math.prod(shape) * max(stored.itemsize, 1) > size:
        raise ValueError(f"{name} has {size} bytes of data, which cannot fill the shape {shape}")
    array = npy.read_array(io.BytesIO(content), allow_pickle=False)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype != _stored_type(dtype):
        raise ValueError(f"{name} holds {array.dtype}, not {dtype}")
    return array.view(dtype)


def _read_records(archive: zipfile.ZipFile, limit: int) -> list[Record] | None:
    """Returns None if the manifest is of another format."""
    manifest = json.loads(archive.read(_member(archive, _MANIFEST)))
    if manifest["format"] != FORMAT:
        return None
    if type(version := manifest["version"]) is not int or version < 1:
        raise ValueError(f"its version is {version!r}")
    if version > VERSION:
        raise _RefusedError(
            f"has format version {version}, from a newer jaxmps; this one reads up to version "
            f"{VERSION}. Upgrade jaxmps."
        )
    entries = manifest["data_sources"]
    members = [_MANIFEST, *(array["file"] for e in entries for array in e["arrays"].values())]
    if (size := sum(_member(archive, name).file_size for name in members)) > limit:
        raise _RefusedError(
            f"needs {size} bytes, more than the limit of {limit}. If you trust the file, pass a "
            "larger max_inflated_bytes."
        )
    records, types = [], dict(name=str | None, kind=str, settings=dict, has_optimizer=bool)
    for entry in entries:
        for field, expected in types.items():
            if not isinstance(entry[field], expected):
                raise TypeError(f"a data source's {field} is {reprlib.repr(entry[field])}")
        arrays = {
            path: _read_array(archive, array["file"], array["dtype"])
            for path, array in entry["arrays"].items()
        }
        records.append(Record(**{field: entry[field] for field in types}, arrays=arrays))
    names = [record.name for record in records]
    if len(set(names)) != len(names) or (None in names and len(names) > 1):
        raise ValueError(f"its data sources have the names {names}")
    return records


def read(check: Checker, path: str | os.PathLike[str], limit: int | None) -> list[Record]:
    content = pathlib.Path(path).read_bytes()
    if limit is None:
        limit = max(_MIN_DEFAULT_LIMIT, _DEFAULT_LIMIT_PER_BYTE * len(content))
    # A truncated file has no ZIP directory, so it is recognised by the name of its first member.
    first_name = content[_FIRST_NAME_OFFSET : _FIRST_NAME_OFFSET + len(_MANIFEST)]
    is_ours = _ZIP_MAGIC.startswith(content[:4]) and _MANIFEST.encode().startswith(first_name)
    problem = f"is not a file that jaxmps.mps.save wrote; it starts with {content[:16]!r}"
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        is_ours = is_ours or _MANIFEST in archive.namelist()
        if (records := _read_records(archive, limit)) is not None:
            return records
    except _RefusedError as error:
        problem = str(error)
    except MemoryError:
        raise
    except Exception as error:  # zipfile, json and NumPy raise many types on damaged input
        if is_ours:
            problem = (
                f"is truncated or damaged: it has {len(content)} bytes, and reading them gave "
                f"{type(error).__name__}: {error}"
            )
    raise check.value_error(f"{path} {problem}")
