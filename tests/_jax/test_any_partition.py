"""Any operation, split in any way over a mesh of either type."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from harness import custom_calls_in, on
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from meshes import KINDS, collectives_in, make_mesh, put_by_size
from subjects import DISTINCT, IMAGE_LAYERS, subjects_of_shape

pytestmark = pytest.mark.slow

# The sizes differ, so each array's axes can be told by them.
SHAPE = BATCH, LENGTH, CHANNELS = 8, 64, 256
SUBJECTS = subjects_of_shape(*SHAPE)
MESHES = [dict(a=4), dict(a=8), dict(a=2, b=2), dict(a=2, b=4), dict(a=4, b=2)]
# These need whole rows.
BY_ROWS = ["add_layer_norm", "gated_branch", "rms_norm", "cosine_distance", "halves"]
NAMES = [*DISTINCT, "rms_norm", "cross_entropy", "cosine_distance"]


def auto_axes_kept(name):
    """The table in docs/sharding.md."""
    if name in IMAGE_LAYERS:
        return {BATCH, CHANNELS}
    if name in BY_ROWS:
        return {BATCH, LENGTH}
    is_loss = "labels" in SUBJECTS[name].floats | SUBJECTS[name].fixed
    return set(SHAPE) if is_loss else {BATCH}


def runs_as_plain_jax(name, mesh, names):
    """On an explicit mesh: a row, a cosine's vector, a group or an image is cut."""
    if name in IMAGE_LAYERS:
        return LENGTH in names
    shards = np.prod([mesh.shape[axis] for axis in names.get(CHANNELS, ())])
    return shards > {"group_norm": 2, **dict.fromkeys(BY_ROWS, 1)}.get(name, np.inf)


@functools.cache
def case(name):
    subject, rng = SUBJECTS[name], np.random.default_rng(0)
    arrays = subject.arrays(rng)
    return subject, arrays, subject.cotangent(rng, arrays)


def check(name, kind, sizes, splits, sets_mesh=False, shards_parameters=True, backend="cpu"):
    """`splits` has, for each mesh axis, the size of the array axes that it splits, or None."""
    subject, arrays, cotangent = case(name)
    mesh = make_mesh(kind, **sizes)
    pairs = list(zip(sizes, splits, strict=True))
    names = {n: tuple(axis for axis, split in pairs if split == n) for n in {*splits} - {None}}
    if name == "halves" and CHANNELS in names:
        names[CHANNELS // 2] = names[CHANNELS]
    placed, fixed, incoming = put_by_size((arrays, subject.fixed, cotangent), mesh, names)
    if not shards_parameters:
        small = {key: a for key, a in arrays.items() if a.ndim < 3 and key != "kernel"}
        placed |= put_by_size(small, mesh, {})

    def both(arrays, fixed, cotangent):
        return subject.value_and_gradients(arrays, cotangent, **fixed, backend=backend)

    with on("cpu"), jax.set_mesh(mesh) if sets_mesh else contextlib.nullcontext():
        compiled = jax.jit(both).lower(placed, fixed, incoming).compile()
        actual = compiled(placed, fixed, incoming)
    subject.check(actual, arrays, cotangent)

    is_explicit = kind == AxisType.Explicit
    if backend != "reference" and not (is_explicit and runs_as_plain_jax(name, mesh, names)):
        assert len(custom_calls_in(compiled.as_text())) >= (1 if name == "head" else 2)
    if is_explicit or names.keys() <= auto_axes_kept(name):
        shard = np.prod(SHAPE) // mesh.size
        assert not [c for c in collectives_in(compiled.as_text()) if c.size >= shard]
        for result, like in zip(*map(jax.tree.leaves, (actual, (incoming, placed))), strict=True):
            if is_explicit or like.shape[:2] == SHAPE[:2]:
                assert result.sharding.is_equivalent_to(like.sharding, like.ndim)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@given(st.data())
def test_drawn_partitions(kind, data):
    sizes = data.draw(st.sampled_from(MESHES))
    splits = [data.draw(st.sampled_from([*SHAPE[::-1], None])) for _ in sizes]
    name, flags = data.draw(st.sampled_from(NAMES)), data.draw(st.tuples(*[st.booleans()] * 2))
    check(name, kind, sizes, splits, *flags)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_length_and_channels(name, kind):
    keeps_channels = kind == AxisType.Explicit or CHANNELS in auto_axes_kept(name)
    check(name, kind, dict(a=4, b=2), [LENGTH, CHANNELS if keeps_channels else BATCH])


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_tensor_parallel_activation_is_never_gathered(kind):
    subject, arrays, cotangent = case("activate")
    mesh = make_mesh(kind, a=4, b=2)
    placed = put_by_size((arrays, cotangent), mesh, {BATCH: "a", CHANNELS: "b"})
    with on("cpu"):
        compiled = jax.jit(subject.value_and_gradients).lower(*placed).compile()
        subject.check(compiled(*placed), arrays, cotangent)
    assert bool(custom_calls_in(compiled.as_text())) == (kind == AxisType.Explicit)
    assert all(c.size <= CHANNELS for c in collectives_in(compiled.as_text()))


@pytest.mark.parametrize("splits", [(BATCH, CHANNELS), (CHANNELS, CHANNELS), (BATCH, None)])
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("name", ["depthwise_conv", "max_pool"])
def test_an_image_layers_batch_and_channels(name, splits, kind):
    check(name, kind, dict(a=4, b=2), splits)
