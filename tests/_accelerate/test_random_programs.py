"""Random programs give the same values, gradients and state with and without `accelerate`."""

import collections
import functools
import os
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerated import outcomes, with_gradients
from flax import nnx
from frameworks import types_of
from harness import normal, on, run
from jax.sharding import PartitionSpec as P
from meshes import KINDS, make_mesh

import jaxmps
from _accelerate.programs import Program, Traits

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("JAXMPS_TEST_PROGRAMS", "48")))
SETTINGS = ["alone", "shard_map", "vmap inside", "shard_map", "vmap outside", "state"]


class Draw:
    """One program in one setting."""

    def __init__(self, seed):
        self.seed, self.setting = seed, SETTINGS[seed % len(SETTINGS)]
        self.supply, self.traits = normal(np.random.default_rng(seed), 2000, "float64"), Traits()
        choose = random.Random(-seed).choice
        is_mapped = self.setting not in ("alone", "state")
        self.names = choose([("a",), ("a",), ("a", "b")]) if is_mapped else ()
        self.kind, self.check_vma = choose(KINDS), choose([True, True, True, False])

    def body(self, supply):
        return Program(self.seed, supply, self.traits, self.names)()

    def mapped(self, function):
        """Gives each device's or index's results."""
        if self.setting == "shard_map":
            mesh = make_mesh(self.kind, **dict.fromkeys(self.names, 2))
            specs = dict(in_specs=P(), out_specs=P(self.names), check_vma=self.check_vma)
            return jax.shard_map(
                lambda x: jax.tree.map(lambda y: y[None], function(x)), mesh=mesh, **specs
            )
        for name in self.names:
            function = jax.vmap(function, in_axes=None, axis_name=name, axis_size=2)
        return function

    def function(self, transform=lambda function: function):
        if self.setting == "vmap outside":
            return self.mapped(transform(self.body))
        return transform(self.mapped(self.body))

    def outcomes(self):
        found = collections.Counter()

        def listing(function):
            return lambda supply: found.update(outcomes(function, supply))

        jax.eval_shape(self.function(listing), self.supply)
        return found

    def assert_close(self, actual, expected, are_gradients=False):
        """A stored value is exact, but its gradient is rounded."""
        assert types_of(actual) == types_of(expected)
        digits = 1e-4 if self.traits.arithmetic == "float32" else 1e-12
        if are_gradients:
            digits = max(digits, 8 * float(jnp.finfo(self.traits.storage).eps))
        for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
            is_finite = np.isfinite(theirs)
            bound = digits * np.abs(theirs[is_finite]).max(initial=1)
            np.testing.assert_allclose(ours[is_finite], theirs[is_finite], rtol=0, atol=bound)
            # The original makes NaN of 0 times an infinity, and of 0 times NaN in a gradient.
            if not are_gradients and not self.traits.has_infinities:
                assert np.isnan(ours[~is_finite]).all()


def is_replaced(outcome):
    return not outcome.startswith("not replaced")


def check_gradients(draw, backend):
    expected = jax.jit(with_gradients(draw.function(), [draw.supply]))(draw.supply)
    fast = draw.function(jaxmps.accelerate)

    def both_ways(supply):
        return with_gradients(fast, [supply])(supply), fast(supply)

    certain = (o for o in draw.outcomes() if o != "a matmul" and "unless" not in o)
    calls = int(any(map(is_replaced, certain)))
    # On a GPU, XLA adds the gradients of the program's own gathers in any order.
    checks = dict(calls=calls, repeats=backend != "cuda")
    (values, gradients), again = run(both_ways, draw.supply, backend=backend, **checks)
    draw.assert_close((values, again), (expected[0], expected[0]))
    draw.assert_close(gradients, expected[1], are_gradients=True)


class Model(nnx.Module):
    """Runs a program, and changes itself in some of the ways that flax's modules do."""

    def __init__(self, draw):
        self.supply = nnx.Param(jnp.asarray(draw.supply))
        self.average = nnx.BatchStat(jnp.zeros(()))
        self.calls, self.is_training = 0, True
        self.body, self.changes = draw.body, tuple(random.Random(draw.seed).sample(range(5), 3))

    def step(self):
        value, extras = self.body(self.supply[...] * (1 if self.is_training else 0.5))
        if 0 in self.changes:
            self.average[...] += value
        if 1 in self.changes:
            self.calls += 1
        if 2 in self.changes:
            self.is_training = not self.is_training
        if 3 in self.changes:
            self.sow(nnx.Intermediate, "seen", value)
        popped = nnx.pop(self, nnx.Intermediate) if 4 in self.changes else None
        return value, extras, jax.tree.leaves(popped)


def check_state(draw):
    """The model is passed by its method, and its weights change between the calls."""
    ours, theirs = Model(draw), Model(draw)
    fast, plain = jaxmps.accelerate(lambda step: step()), nnx.jit(Model.step)
    for _ in range(2):
        draw.assert_close(fast(ours.step), plain(theirs))
        draw.assert_close(nnx.state(ours), nnx.state(theirs))
        assert (ours.calls, ours.is_training) == (theirs.calls, theirs.is_training)
        for model in (ours, theirs):
            model.supply[...] = model.supply[::-1]


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")  # Programs in the wild still do.
@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_changes(exact_backend, seed):
    draw = Draw(seed)
    # Only the CPU has enough devices for a mesh.
    backend = "cpu" if draw.setting == "shard_map" else exact_backend
    with on(backend), jax.default_matmul_precision("highest"):
        check_state(draw) if draw.setting == "state" else check_gradients(draw, backend)


def test_a_good_share_of_sites_is_replaced_in_every_setting(exact_backend):
    found = collections.defaultdict(collections.Counter)
    for draw in map(Draw, range(72)):
        found[draw.setting] += draw.outcomes()
    for setting, counts in found.items():
        replaced = sum(count for outcome, count in counts.items() if is_replaced(outcome))
        assert replaced > 0.4 * counts.total(), setting
    every = functools.reduce(collections.Counter.__add__, found.values())
    norms = [f"{kind}_norm" for kind in ("batch", "group", "instance", "layer", "rms", "add_layer")]
    kinds = {re.split(r"[,:]| \+", outcome)[0] for outcome in every}
    assert kinds >= {*norms, "cross_entropy", "linear_cross_entropy", "not replaced"}
    heads = "".join(outcome for outcome in every if outcome.startswith("linear_cross_entropy"))
    assert "argmax" in heads and "fourth matmul" in heads
    fused = {part for outcome in every for part in outcome.split(" + ")}
    assert fused >= {"activate", "bias", "multiplier", "halves", "modulation"}
    assert fused >= {"branch_bias", "branch_scale", "branch_mask"}
    assert kinds >= {"max_pool", "avg_pool", "upsample", "pad"}
    assert kinds >= {"depthwise_conv"} | ({"a matmul"} if exact_backend == "cpu" else set())
