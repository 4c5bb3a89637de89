"""The recipes of the porting page, against loops that place each window as Apple's headers do."""

import functools
import pathlib
import types

import jax
import numpy as np
import pytest
import run_page
from harness import assert_close, normal, wide

PAGE = pathlib.Path(__file__).parents[2] / "docs/porting-from-mps.md"
WINDOW, STRIDES = (3, 2), (2, 1)


@pytest.fixture(scope="module")
def page():
    """Its functions. tests/test_docs.py runs the rest."""
    names = {}
    for block in run_page.python_blocks(PAGE.read_text("utf-8")):
        if "def " in block.code:
            exec(block.code, names)
    return types.SimpleNamespace(**names)


def starts(size, window, stride, padding):
    """Where the windows begin along one axis. Both axes here have an odd total of padding."""
    if padding == "VALID":
        return range(0, size - window + 1, stride)
    first = range(0, size, stride)
    missing = first[-1] + window - size
    before = missing - missing // 2 if padding == "SAME_LOWER" else missing // 2
    return [start - before for start in first]


def by_windows(x, padding, function):
    """Applies a function to each window's {(row, column) in the window: pixel} inside the image."""
    tops, lefts = map(starts, x.shape[1:3], WINDOW, STRIDES, [padding] * 2)

    def inside(image, top, left):
        places = [(r, c) for r, c in np.ndindex(WINDOW) if top + r >= 0 and left + c >= 0]
        places = [(r, c) for r, c in places if top + r < x.shape[1] and left + c < x.shape[2]]
        return {(r, c): image[top + r, left + c] for r, c in places}

    return np.array([[[function(inside(i, t, s)) for s in lefts] for t in tops] for i in wide(x)])


@pytest.mark.parametrize("padding", ["SAME_LOWER", "SAME", "VALID"])
def test_convolution(page, rng, padding):
    x, flat, biases = normal(rng, (2, 6, 5, 4)), normal(rng, 6 * 3 * 2 * 2), normal(rng, 6)

    def outputs(pixels):
        sums = wide(biases)
        for (row, column), pixel in pixels.items():
            for out, channel in np.ndindex(6, 2):
                weight = flat[((out * 3 + row) * 2 + column) * 2 + channel]
                sums[out] += weight * pixel[out // 3 * 2 + channel]
        return sums

    convolve = functools.partial(page.convolve, strides=STRIDES, padding=padding, groups=2)
    with jax.default_matmul_precision("highest"):
        y = jax.jit(convolve)(dict(weights=flat.reshape(6, 3, 2, 2), biases=biases), x)
    assert_close(y, by_windows(x, padding, outputs))


@pytest.mark.parametrize("padding", ["SAME_LOWER", "SAME", "VALID"])
def test_depthwise_convolution(page, rng, padding):
    x, flat, biases = normal(rng, (2, 6, 5, 4)), normal(rng, 4 * 3 * 2), normal(rng, 4)

    def outputs(pixels):
        channels = np.arange(4)
        terms = (flat[(channels * 3 + r) * 2 + c] * pixel for (r, c), pixel in pixels.items())
        return sum(terms, wide(biases))

    parameters = dict(weights=flat.reshape(4, 3, 2), biases=biases)
    y = page.convolve_depthwise(parameters, x, STRIDES, padding)
    assert_close(y, by_windows(x, padding, outputs))


def test_pooling(page, rng):
    x, options = normal(rng, (2, 6, 5, 3)), (WINDOW, STRIDES)
    found = jax.jit(
        lambda x: [
            page.max_pool(x, *options),
            page.max_pool(x, *options, clamp=False),
            page.average_pool(x, *options),
            page.average_pool(x, *options, clamp=False),
        ]
    )(x)

    def with_zeros(pixels, axis):
        return np.max(pixels + [0 * pixels[0]] * (6 - len(pixels)), axis)

    functions = np.max, with_zeros, np.mean, lambda pixels, axis: np.sum(pixels, axis) / 6
    for y, function in zip(found, functions, strict=True):
        assert_close(y, by_windows(x, "SAME_LOWER", lambda p, f=function: f(list(p.values()), 0)))


def test_dropout(page):
    x = np.full((50, 2, 3, 40), 2, np.float32)
    # This generator compiles faster than the default one.
    y = np.asarray(
        jax.jit(lambda: page.dropout(x, jax.random.key(0, impl="rbg"), 0.8, (0, 1, 1)))()
    )
    assert set(y.flat) == {0, 2.5} and abs((y != 0).mean() - 0.8) < 0.02
    assert [bool(np.ptp(y, axis).any()) for axis in range(4)] == [True, False, True, True]
