"""The kernels and `reference` agree on inputs salted with zeros, infinities, NaN and extremes."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ARITHMETIC, PER_ELEMENT, SOFTMAX
from harness import BACKENDS, compile_for, custom_calls_in, on
from subjects import TYPICAL_ONLY

import jaxmps
from jaxmps._ops.catalog import CATALOG

pytestmark = pytest.mark.slow

DRAWS = 6 * int(os.environ.get("JAXMPS_TEST_EXAMPLES", "15"))
SIMULATE_EVERY = 4
SPECIAL = [0, 0, 0, 1, np.inf, -np.inf, np.nan]
# No product of these is subnormal, which one processor would flush to zero and another keep.
TINY = [1e-17, -1e-17, 1e-30, -1e-30]
HUGE = [1e17, -1e17, 1e30, -1e30]


def loss(kind, shape, labels=None, weights=None, **options):
    """`labels` is None for dense ones, or else the shape of class indices."""
    shapes = dict(predictions=shape, labels=labels or shape, weights=weights or shape)
    return functools.partial(jaxmps.loss, kind=kind, **{"reduction": "none", **options}), shapes


def softmax(shape, axis, indices, per_class=False, **options):
    terms = tuple(np.delete(shape, axis).tolist())
    weights = tuple(n if i == axis else 1 for i, n in enumerate(shape)) if per_class else terms
    if indices:
        options["ignore_index"] = -1
    return loss(SOFTMAX, shape, terms if indices else None, weights, channel_axis=axis, **options)


def norm(function, shape, axis, *more, **options):
    shapes = dict(x=shape, gamma=(shape[axis],), beta=(shape[axis],))
    shapes |= {name: shape if name in ("residual", "mask") else (shape[axis],) for name in more}
    return functools.partial(function, channel_axis=axis, **options), shapes


def batch_norm(**arguments):
    y, moments = jaxmps.batch_norm(**arguments)
    return y, moments.mean, moments.variance


def arithmetic(name, secondary, **options):
    shapes = dict(primary=(4, 6), secondary=secondary)
    return functools.partial(getattr(jaxmps, name), **options), shapes


def row_norm(function, *more, **options):
    shapes = dict(x=(3, 8), gamma=(8,), beta=(8,)) | dict.fromkeys(more, (3, 8))
    return functools.partial(function, **options), shapes


def entropy(shape, **options):
    def function(predictions, **arguments):
        return jaxmps.cross_entropy(predictions, **arguments, **options, ignore_index=-1)

    options |= dict(reduction="none", z_loss=0.1, return_logsumexp=True)
    return function, dict(predictions=shape, labels=shape[:1], weights=shape[:1])


def unpadded_convolution(weights, **arguments):
    """Whether zeros outside an array meet a NaN in the weights or in dy is left open."""
    weights = jnp.where(jnp.isfinite(weights), weights, 0)
    return jaxmps.depthwise_conv(weights=weights, padding="VALID", **arguments)


frozen, statistics = jaxmps.batch_norm_inference, ("mean", "variance")
CASES = {
    **{kind: loss(kind, (24,)) for kind in PER_ELEMENT},
    "summed": loss("log", (3, 2), weights=(2,), reduction="sum_by_nonzero_weights", epsilon=1e-8),
    "cosine": loss("cosine_distance", (8, 3), weights=(8,)),
    "short rows": softmax((8, 5), 1, indices=True),
    "short dense rows": softmax((8, 5), 1, indices=False, per_class=True),
    "long rows": softmax((4, 1027), 1, indices=True),
    "long dense rows": softmax((4, 515), 1, indices=False),
    "classes first": softmax((3, 8), 0, indices=True, per_class=True, label_smoothing=0.1),
    "many classes first": softmax((131, 4), 0, indices=False),
    "add": arithmetic("add", (6,), bias=1e-8, minimum=-1),
    "subtract": arithmetic("subtract", (4, 6), secondary_scale=3),
    "multiply": arithmetic("multiply", (4, 1), primary_scale=0.5, secondary_scale=-3),
    "divide": arithmetic("divide", (6,), maximum=2),
    "batch": norm(batch_norm, (5, 8), 1),
    "batch, masked": norm(batch_norm, (2, 4, 5), 1, "mask", "residual", activation="silu"),
    "frozen": norm(frozen, (3, 8), 1, *statistics, "residual", activation="relu"),
    "frozen, masked": norm(frozen, (3, 4), 1, *statistics, "mask", activation="gelu"),
    "instance": norm(jaxmps.instance_norm, (2, 3, 8), 1, "mask", activation="relu6"),
    "group": norm(jaxmps.group_norm, (2, 3, 4), 2, num_groups=2, activation="leaky_relu"),
    "layer": row_norm(jaxmps.layer_norm, activation="hard_swish"),
    "rms, masked": row_norm(jaxmps.rms_norm, "mask", activation="gelu_exact"),
    "z-loss": entropy((4, 515)),
    "soft cap": entropy((8, 5), soft_cap=2),
    **{
        entry.name: (functools.partial(entry), entry.shapes(dict(b=3, l=2, w=2, c=4, d=8, v=5)))
        for entry in CATALOG
        if entry.name in TYPICAL_ONLY
    },
    "depthwise_conv": (
        functools.partial(unpadded_convolution, channel_axis=-1),
        dict(x=(2, 4, 5, 4), weights=(3, 2, 1, 4), bias=(4,)),
    ),
}


def salted(rng, shape, grains, is_huge):
    """Each extreme has digits of its own, since huge numbers that cancel leave only rounding."""
    plain = rng.uniform(0.05, 0.95, shape) * rng.choice([1, 1, 1, -3], shape)
    extreme = rng.choice(HUGE + TINY if is_huge else TINY, shape) * rng.uniform(1, 2, shape)
    salt = np.where(rng.random(shape) < 0.5, rng.choice(SPECIAL, shape), extreme)
    is_salt = rng.random(shape) < min(0.5, grains / plain.size)
    return np.float32(np.where(is_salt, salt, plain))


def draw(rng, shapes, results, sums):
    """The arrays to differentiate, their tangents, the cotangents, and the other arrays.

    Where products are summed, only one array gets huge numbers: whether products that overflow add
    up to infinity or to NaN depends on their order, and on which of them a processor fuses.
    """
    names = [*shapes, "directions"]
    huge = [rng.choice(names)] if sums else names
    grains = rng.choice([0.3, 1, 4])
    arrays = {name: salted(rng, shape, grains, name in huge) for name, shape in shapes.items()}
    if "x" in huge:
        # A lone outlier would be its own statistic, and its gradient nothing but rounding.
        arrays["x"] = salted(rng, shapes["x"], grains, False) * np.float32(rng.choice(HUGE))
    fixed = {}
    if "mask" in arrays:
        fixed["mask"] = rng.random(arrays.pop("mask").shape) < 0.7
    if shapes.get("labels") != shapes.get("predictions"):
        fixed["labels"] = rng.integers(-2, 4, arrays.pop("labels").shape, np.int32)
    if "weights" in arrays:
        arrays["weights"][rng.random(shapes["weights"]) < 0.25] = 0
    zeros, grains = rng.choice([0, 0.3, 0.9]), rng.choice([0, 1])

    def direction(like):
        values = salted(rng, like.shape, grains, "directions" in huge)
        return np.where(rng.random(like.shape) < zeros, 0, values)

    return arrays, *jax.tree.map(direction, (arrays, results)), fixed


def compiled_on(name, function, example):
    def everything(arrays, tangents, cotangents, fixed):
        bound = lambda arrays: function(**arrays, **fixed, backend=backend)  # noqa: E731
        value, pullback = jax.vjp(bound, arrays)
        jvp = jax.jvp(bound, (arrays,), (tangents,))[1]
        return dict(value=value, gradients=pullback(cotangents)[0], jvp=jvp)

    with on(name) as backend:
        compiled = compile_for(backend, everything, *example)
    assert bool(custom_calls_in(compiled.as_text())) == (name != "reference")
    return lambda *args: {
        jax.tree_util.keystr(path): np.asarray(leaf, np.float64)
        for path, leaf in jax.tree.leaves_with_path(compiled(*args))
    }


def play(reference, rng, example, expected):
    """How far each result moves when the inputs move by a few dozen roundings."""
    nudge = lambda a: np.float32(a * (1 + 1e-5 * rng.normal(size=a.shape)))  # noqa: E731
    nudged = [reference(*jax.tree.map(nudge, example[:3]), example[3]) for _ in range(4)]
    moves = {name: [np.abs(other[name] - x) for other in nudged] for name, x in expected.items()}
    return {name: np.nan_to_num(move, posinf=0).max(0) for name, move in moves.items()}


def tolerance(expected, function, shapes):
    """Five digits of each result, or in a norm of the largest in its channel or group."""
    size = np.nan_to_num(np.abs(expected), posinf=0)
    if expected.shape == shapes.get("x"):
        # A row norm has a statistic for each index of axis 0.
        others = np.delete(range(size.ndim), function.keywords.get("channel_axis", 0))
        size = size.max(tuple(others), keepdims=True)
        if groups := function.keywords.get("num_groups"):
            size = size.reshape(groups, -1).max(1).repeat(size.size // groups)
    return 1e-5 * size + 1e-30


@pytest.mark.parametrize("case", CASES)
@np.errstate(all="ignore")
def test_values_gradients_and_tangents(case):
    function, shapes = CASES[case]
    rng = np.random.default_rng(list(case.encode()))
    sums = case not in PER_ELEMENT + ARITHMETIC
    arrays, *_, fixed = draw(rng, shapes, (), sums)
    results = jax.eval_shape(function, **arrays, **fixed)
    examples = [draw(rng, shapes, results, sums) for _ in range(DRAWS)]
    kernels = {name: compiled_on(name, function, examples[0]) for name in {"reference", *BACKENDS}}
    reference, finite = kernels.pop("reference"), []
    for number, given in enumerate(examples):
        expected, allowed = reference(*given), None
        finite += [np.isfinite(x).mean() for x in expected.values()]
        for backend, kernel in kernels.items():
            if backend == "simulator" and number % SIMULATE_EVERY:
                continue
            for name, found in kernel(*given).items():
                wanted = expected[name]
                agrees = np.isclose(found, wanted, 0, tolerance(wanted, function, shapes), True)
                if not agrees.all():
                    allowed = allowed or play(reference, rng, given, expected)
                    agrees |= np.abs(found - wanted) <= allowed[name]
                assert agrees.all(), (
                    f"{name} at {np.argwhere(~agrees)[0]}: {backend} gives {found[~agrees][0]} "
                    f"and reference {wanted[~agrees][0]}, for {given}"
                )
    # Agreeing on nothing but NaN, or never seeing one, would prove little.
    assert 0.3 < np.mean(finite) < 0.999
