"""Seeded damage to a saved file. For a long run: `python tests/mps/damage.py FIRST_SEED COUNT`."""

import io
import json
import pathlib
import random
import sys
import tempfile
import zipfile

import jax.numpy as jnp
import optax

from jaxmps import mps

MANIFEST = "jaxmps.json"
DTYPES = [
    "O",
    "bool",
    "int32",
    "uint16",
    "float16",
    "float64",
    "complex64",
    "U1",
    "V0",
    "m8",
    "f4,(",
]
VALUES = [
    *(None, True, 0, -1, 3, 0.5, 2**63, 10**400, float("nan"), float("inf"), [], {}, [[]], {"": 0}),
    *("", "0.npy", "1.npy", MANIFEST, "custom", "function", "x_normalization", "\ud800", *DTYPES),
    *("group_normalization", "batch_normalization", "gamma", "optimizer_state"),
]
HEADER_VALUES = dict(
    descr=[*map(repr, [*DTYPES, ">f4", "<u4", [("a", "f4")], [()], ("f4", 2), ()]), "{[]}", "'"],
    fortran_order=["True", "0", "-" * 3000 + "1"],
    shape=[*map(repr, [(), (0,), (1, 2), (-1,), (-1, -2), (2**40,), (0, 2**62), (True,)]), "(2L,"],
)


def sources():
    optimizer = mps.adam(optax.constant_schedule(0.1))
    batch = mps.BatchNormalizationDataSource([1, 2], None, [3, 4], [5, 6], optimizer=optimizer)
    return [
        batch.with_learning_rate(0.5),
        dict(
            group=mps.GroupNormalizationDataSource([1, 2], [3, 4], 2, label="group"),
            function=mps.FunctionDataSource([jnp.ones((1, 2), jnp.bfloat16)]),
            custom=(7, jnp.ones(2)),
        ),
    ]


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    """With right sizes and CRCs, so that damage to a member gets past the ZIP layer."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def npy(descr="'<f4'", fortran_order="False", shape="(2,)", data=bytes(8)):
    header = f"{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + data


def _with_other_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start, length = rng.randrange(len(content) + 1), rng.choice([1, 1, 2, 4])
        new = rng.choice([rng.randbytes(length), b"\xff" * length, bytes(length), b"", b"(", b"9"])
        content[start : start + length] = new
    return bytes(content)


def _places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def _with_other_structure(rng, text):
    manifest = json.loads(text)
    places = list(_places(manifest))
    (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
    old = holder.pop(key)
    if isinstance(holder, dict) and (action := rng.randrange(6)):
        if action == 1:
            holder[str(rng.choice(VALUES))] = old
        elif action == 2 and other is not holder:
            holder[key] = json.loads(json.dumps(other[other_key]))
        else:
            holder[key] = rng.choice(VALUES)
    return json.dumps(manifest).encode()


def damaged(rng, members):
    members, level = dict(members), rng.randrange(6)
    name = rng.choice(list(members))
    if level == 0:
        return _with_other_bytes(rng, zipped(members))
    if level == 1:
        members[name] = _with_other_bytes(rng, members[name])
    elif level == 2:
        fields = rng.sample(list(HEADER_VALUES), rng.randint(1, 2))
        members[name] = npy(**{field: rng.choice(HEADER_VALUES[field]) for field in fields})
    elif level == 3:  # an array of another type, of which the manifest knows
        dtype, shape = rng.choice(DTYPES), rng.choice(["(2,)", *HEADER_VALUES["shape"]])
        members[name] = npy(repr(dtype), shape=shape, data=bytes(16))
        entry = f'"file": "{name}",\n     "dtype": "'.encode()
        members[MANIFEST] = members[MANIFEST].replace(entry, entry + f'{dtype}", "was": "'.encode())
    else:
        for _ in range(level - 3):
            members[MANIFEST] = _with_other_structure(rng, members[MANIFEST])
    return zipped(members)


def outcomes(path, seeds):
    """Loads a damaged file for each seed, and gives its ValueError or None."""
    originals = []
    for source in sources():
        mps.save(path, source)
        originals.append((source, members_of(path)))
    for seed in seeds:
        rng = random.Random(seed)
        source, members = rng.choice(originals)
        path.write_bytes(damaged(rng, members))
        try:
            mps.load(path, like=rng.choice([source, None]))
        except ValueError as error:
            yield error
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
        else:
            yield None


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        found = outcomes(pathlib.Path(folder, "file"), range(first, first + count))
        print(sum(error is None for error in found), "of", count, "loaded")
