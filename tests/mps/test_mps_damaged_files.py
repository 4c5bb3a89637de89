"""Whatever a file holds, loading it takes bounded memory and can fail only with ValueError."""

import json
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from jaxmps import mps

from . import damage
from .damage import MANIFEST, npy, zipped

MIB = 2**20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.fixture
def members(path):
    mps.save(path, mps.InstanceNormalizationDataSource([1, 2], None, epsilon=0.5))
    return damage.members_of(path)


def refusal(path, content, **options):
    """The error's message. Also checks that loading took little memory."""
    path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"^jaxmps\.mps\.load") as caught:
            mps.load(path, **options)
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.mark.parametrize(
    "array, cause",
    [
        (npy(shape="(2,"), "0.npy has a broken header"),
        (npy(descr="'f4,('"), "0.npy has a broken header"),
        (npy(descr="()"), "0.npy has a broken header"),
        (
            npy(shape="(300000000,)"),
            "8 bytes of data, which cannot fill the shape (300000000,)",
        ),
        (npy(shape="(-1, -2)"), "cannot fill the shape (-1, -2)"),
    ],
    ids=["bracket", "syntax", "index", "long", "negative"],
)
def test_a_broken_array_is_named(path, members, array, cause):
    assert cause in refusal(path, zipped(members | {"0.npy": array}))


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("0.5", str(10**400), "epsilon is too large"),
        ('channels": 2', f'channels": {10**400}', "number_of_feature_channels is too large"),
        ("0.5", "[" * 500 + "]" * 500, "epsilon is a list"),
        ("0.5", "[" * 100_000, "recursion"),
        ('"float32"', '"f4,("', "is not a numeric type"),
    ],
    ids=["epsilon", "channels", "nested", "deep", "dtype"],
)
def test_a_broken_manifest_is_named(path, members, old, new, cause):
    manifest = members[MANIFEST].replace(old.encode(), new.encode())
    assert cause in refusal(path, zipped(members | {MANIFEST: manifest}))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("name", [MANIFEST, "0.npy"])
def test_a_compressed_member_is_refused_before_it_is_unpacked(path, members, method, name):
    path.write_bytes(zipped({n: content for n, content in members.items() if n != name}))
    with zipfile.ZipFile(path, "a", method, compresslevel=1) as archive:
        archive.writestr(name, members[name] + bytes(3 * MIB))
    message = refusal(path, path.read_bytes())
    assert f"{name} is compressed" in message and "zip -0" in message


def test_a_wrong_size_in_the_directory_is_named(path, members):
    content = bytearray(zipped(members))
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 1_200_000_000)
    assert "0.npy does not have the size" in refusal(path, content)


def test_the_limit_can_be_set(path, members):
    size = sum(map(len, members.values()))
    message = refusal(path, zipped(members), max_inflated_bytes=size - 1)
    assert f"needs {size} bytes" in message and "damaged" not in message
    assert mps.load(path, max_inflated_bytes=size).epsilon == 0.5


def test_a_member_counts_as_often_as_it_is_used(path, members):
    manifest = json.loads(members[MANIFEST])
    arrays = manifest["data_sources"][0]["arrays"]
    arrays |= {str(n): arrays["gamma"] for n in range(300)}
    large = npy(shape=f"({MIB // 16},)", data=bytes(MIB // 4))
    content = zipped({MANIFEST: json.dumps(manifest), "0.npy": large})
    message = refusal(path, content)
    assert f"limit of {64 * MIB}" in message and "max_inflated_bytes" in message


def test_what_save_wrote_is_within_the_limit_at_any_size(path, monkeypatch):
    monkeypatch.setattr("jaxmps.mps._archive._MIN_DEFAULT_LIMIT", 0)
    mps.save(path, [np.zeros(MIB, np.uint8)])
    assert mps.load(path, like=[np.ones(MIB, np.uint8)])[0].max() == 0
    mps.save(path, mps.InstanceNormalizationDataSource([1], None, label="x" * MIB))
    assert len(mps.load(path).label) == MIB


@pytest.mark.parametrize("value", [None, {"norm": None}, mps.ImageNode()])
def test_saving_nothing_leaves_the_file(path, members, value):
    with pytest.raises(TypeError, match="must be a data source"):
        mps.save(path, value)
    assert damage.members_of(path) == members


# NumPy warns of old spellings in a header.
@pytest.mark.filterwarnings("ignore")
def test_seeded_damage(path):
    errors = list(damage.outcomes(path, range(300)))
    assert all(str(error).startswith("jaxmps.mps.load") for error in errors if error)
    # The damage reaches every layer.
    for words in "None", "CRC", "broken header", "JSON", "lacks", "must be":
        assert any(words in str(error) for error in errors), words
