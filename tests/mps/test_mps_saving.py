"""Saved data sources: the format's promise, and files that are not what they should be."""

import dataclasses
import io
import json
import os
import pathlib
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import normal

from jaxmps import mps

VERSION_1 = pathlib.Path(__file__).parents[1] / "data/data_sources_v1.jaxmps"


def assert_same(actual, expected):
    pairs = [jax.tree.leaves_with_path(tree) for tree in (actual, expected)]
    for (path, a), (same_path, b) in zip(*pairs, strict=True):
        assert path == same_path and type(a) is type(b)
        if jnp.issubdtype(jnp.asarray(a).dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        np.testing.assert_array_equal(a, b, strict=True)


def fresh_sources():
    """One of each kind, and each layout of our optimisers' states."""
    gamma, beta = [1, 2], [-1, 0.5]

    def schedule(step):
        return 0.5

    def instance(optimizer):
        return mps.InstanceNormalizationDataSource(gamma, None, optimizer=optimizer)

    return dict(
        batch=mps.BatchNormalizationDataSource(
            gamma, beta, [3, 4], [5, 6], momentum=0.75, epsilon=1e-3, optimizer=mps.adam()
        ),
        group=mps.GroupNormalizationDataSource(gamma, beta, 1, label="größe"),
        sgd=instance(mps.sgd(schedule, regularization_type="l1")),
        momentum=instance(mps.sgd(schedule, momentum_scale=0.5)),
        nesterov=instance(mps.sgd(schedule, momentum_scale=0.5, use_nesterov_momentum=True)),
        rmsprop=instance(mps.rmsprop(schedule, regularization_type="l2")),
        function=mps.FunctionDataSource(
            {"layers": [jnp.array([[1.5, -2]], jnp.bfloat16)]},
            optimizer=mps.adam(schedule, amsgrad=True),
        ),
    )


def changed(sources):
    """What the version-1 file holds: a different whole number is added to each array."""
    leaves, structure = jax.tree.flatten(sources)
    return structure.unflatten([leaf + (index + 1) for index, leaf in enumerate(leaves)])


def test_a_version_1_file_loads():
    like = fresh_sources()
    like["batch"] = like["batch"].replace(epsilon=0.5, momentum=0.5)
    loaded = mps.load(VERSION_1, like=like)
    assert_same(loaded, changed(like))
    batch, group = loaded["batch"], loaded["group"]
    assert (batch.epsilon, batch.momentum, batch.beta.tolist()) == (1e-3, 0.75, [0, 1.5])
    assert (group.label, group.number_of_groups, group.optimizer) == ("größe", 1, None)


def test_the_writer_keeps_to_version_1_and_numpy_reads_it(tmp_path):
    mps.save(tmp_path / "new", changed(fresh_sources()))
    with np.load(tmp_path / "new") as new, np.load(VERSION_1) as old:
        assert json.loads(new["jaxmps.json"]) == json.loads(old["jaxmps.json"])
        for name in old.files[1:]:
            np.testing.assert_array_equal(new[name], old[name], strict=True)


@pytest.fixture
def states(rng):
    norm = mps.InstanceNormalization(mps.InstanceNormalizationDataSource([1, 1], [0, 0]))
    x = normal(rng, (2, 3, 1, 2))
    return norm.gradient(normal(rng, x.shape), x, norm(x)[1])[1]


def test_any_optimizer_continues_as_if_never_stopped(tmp_path, states):
    optimizer = optax.chain(optax.add_noise(0.1, 0.5, 7), optax.adam(0.1, mu_dtype="bfloat16"))
    source = mps.InstanceNormalizationDataSource([1, 2], [3, 4], optimizer=optimizer)
    source = source.update_gamma_and_beta(states)[1]
    mps.save(tmp_path / "first", source)

    alone = mps.load(tmp_path / "first")
    assert_same(mps.InstanceNormalization(alone), mps.InstanceNormalization(source))
    with pytest.raises(ValueError, match="loaded without its optimiser"):
        alone.update_gamma_and_beta(states)
    mps.save(tmp_path / "second", alone)

    resumed = mps.load(str(tmp_path / "second"), optimizer=optimizer)
    assert_same(resumed.update_gamma_and_beta(states), source.update_gamma_and_beta(states))


def test_a_file_without_an_optimizer_starts_one_afresh(tmp_path):
    source, optimizer = fresh_sources()["group"], mps.adam()
    mps.save(tmp_path / "file", source)
    assert_same(
        mps.load(tmp_path / "file", optimizer=optimizer), source.replace(optimizer=optimizer)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Mine:
    gamma: np.ndarray
    steps: int


def test_a_class_of_the_users_needs_like(tmp_path):
    mps.save(tmp_path / "file", Mine(np.array([0.1, 0.2]), 7))
    loaded = mps.load(tmp_path / "file", like=Mine(np.zeros(2), 0))
    assert_same(loaded, Mine(np.array([0.1, 0.2]), 7))
    with pytest.raises(ValueError, match="needs like="):
        mps.load(tmp_path / "file")


def test_float64_is_not_rounded_silently(tmp_path):
    with jax.enable_x64(True):
        mps.save(tmp_path / "file", mps.InstanceNormalizationDataSource(np.array([0.1]), None))
        assert mps.load(tmp_path / "file").gamma.item() == 0.1
    with jax.enable_x64(False), pytest.raises(ValueError, match="needs jax_enable_x64"):
        mps.load(tmp_path / "file")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        mps.save(path, fresh_sources()["group"])
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    path, link = tmp_path / "file", tmp_path / "latest"
    path.touch(0o600)
    link.symlink_to(path)
    mps.save(link, fresh_sources()["group"])
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert mps.load(path).label == "größe"


@pytest.fixture
def saved(tmp_path):
    mps.save(tmp_path / "file", fresh_sources()["group"])
    return tmp_path / "file"


def test_every_truncation_is_named(saved):
    for length in reversed(range(saved.stat().st_size)):
        os.truncate(saved, length)
        with pytest.raises(ValueError, match=f"truncated or damaged: it has {length} bytes"):
            mps.load(saved)


def test_no_flipped_bit_is_misread(saved):
    content, source = saved.read_bytes(), mps.load(saved)
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        saved.write_bytes(damaged)
        try:
            loaded = mps.load(saved)
        except ValueError as error:
            assert "damaged" in str(error)
        else:  # the bit was in a date, or a second copy of a ZIP field
            assert jax.tree.structure(loaded) == jax.tree.structure(source)
            assert_same(loaded, source)


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        b"gamma,beta\n1,0\n",
        b"version https://git-lfs.github.com/spec/v1\n",
        pickle.dumps({"gamma": 1}),
        written(lambda file: np.save(file, np.ones(2))),
        written(lambda file: np.savez(file, gamma=np.ones(2))),
    ],
    ids=["csv", "pointer", "pickle", "npy", "npz"],
)
def test_a_foreign_file_is_named(saved, content):
    saved.write_bytes(content)
    with pytest.raises(ValueError, match=r"is not a file that jaxmps\.mps\.save wrote"):
        mps.load(saved)


def repack(path, edit):
    """Zips the members again in another order, as another tool might."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in sorted(archive.namelist())}
    manifest = json.loads(members["jaxmps.json"])
    edit(manifest, manifest["data_sources"][0], members)
    members["jaxmps.json"] = json.dumps(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_repacked_file_with_more_keys_and_the_other_byte_order_loads(saved):
    def edit(manifest, source, members):
        manifest["note"] = source["note"] = "ignored"
        members["0.npy"] = written(lambda file: np.save(file, np.array([-1, 0.5], ">f4")))

    repack(saved, edit)
    assert_same(mps.load(saved), fresh_sources()["group"])


PICKLED = written(lambda file: np.save(file, np.array([None, None]), allow_pickle=True))


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda m, s, files: m.update(version=2, data_sources=0), "version 2, from a newer jaxmps"),
        (lambda m, s, files: s.update(kind="layer_normalization"), "is from a newer jaxmps"),
        (lambda m, s, files: m.update(version="1"), "damaged"),
        (lambda m, s, files: m.update(format="other"), "is not a file that"),
        (lambda m, s, files: m.update(data_sources=[s, s]), "damaged"),
        (lambda m, s, files: s.update(settings={}), "lacks the settings"),
        (lambda m, s, files: s["settings"].update(epsilon=-1), "epsilon must be"),
        (lambda m, s, files: s["arrays"]["beta"].update(dtype="int32"), "holds float32, not int32"),
        (lambda m, s, files: files.pop("1.npy"), "damaged"),
        (lambda m, s, files: files.update({"0.npy": PICKLED}), "allow_pickle=False"),
    ],
)
def test_a_newer_or_inconsistent_file_is_named(saved, edit, message):
    repack(saved, edit)
    with pytest.raises(ValueError, match=message):
        mps.load(saved)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda s: s["batch"], "a dictionary with the keys .*; got a BatchNormalizationDataSource"),
        (lambda s: s | dict(extra=s["batch"]), "got the keys .*'extra'"),
        (lambda s: s | dict(group=s["batch"]), "'group' in .* of the kind 'group_normalization'"),
        (lambda s: s | dict(sgd=s["rmsprop"]), "the optimiser or the parameters differ"),
        (
            lambda s: s | dict(group=mps.GroupNormalizationDataSource([1], [0], 1)),
            r"beta is float32 of shape \(2,\) in the file, but float32 of shape \(1,\)",
        ),
    ],
)
def test_a_file_that_does_not_fit_like(change, message):
    with pytest.raises(ValueError, match=message):
        mps.load(VERSION_1, like=change(fresh_sources()))


@pytest.mark.parametrize(
    "value, message",
    [
        (object(), "must be a pytree"),
        (Mine(np.ones(2), "seven"), "steps is 'seven'"),
        ({1: Mine(np.ones(2), 0)}, "names must be strings"),
        (mps.Graph(mps.ImageNode()), "pass graph.data_sources"),
    ],
)
def test_what_cannot_be_saved(tmp_path, value, message):
    with pytest.raises(TypeError, match=message):
        mps.save(tmp_path / "file", value)
    assert not list(tmp_path.iterdir())


def test_swapped_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="the path comes first"):
        mps.save(fresh_sources(), tmp_path / "file")
