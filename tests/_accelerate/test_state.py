"""What a function changes is carried back or refused, and what its caller changes is seen."""

import dataclasses
import functools
import warnings
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerated import outcomes
from flax import linen as nn
from flax import nnx
from frameworks import assert_trees_close
from harness import normal

import jaxmps

pytestmark = pytest.mark.usefixtures("exact_backend")
may_run_as_written = pytest.mark.filterwarnings("ignore:jaxmps.accelerate.*as written")


def rms(x, epsilon=1e-2):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


@pytest.fixture
def x(rng, exact_backend):
    return jnp.asarray(normal(rng, (3, 4), "float64"))


class Scaled(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return rms(x) * self.weight[...]

    encode = __call__


class Plain:
    weight = 1.0

    def __call__(self, x):
        return rms(x) * self.weight

    encode = __call__


@dataclasses.dataclass(unsafe_hash=True)
class Hashed(Plain):
    weight: float = 1.0


def closure(model):
    def helper(x):
        return model(x)

    return lambda x: helper(x)


@may_run_as_written
@pytest.mark.parametrize("under", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("is_argument", [True, False])
@pytest.mark.parametrize(
    ("kind", "holder"),
    [
        *((kind, lambda model: model) for kind in (Scaled, Plain, Hashed)),
        *((kind, lambda model: model.encode) for kind in (Scaled, Plain, Hashed)),
        *((kind, functools.partial) for kind in (Scaled, Plain)),
        (Scaled, closure),
    ],
)
def test_new_weights_are_seen(x, kind, holder, is_argument, under):
    model = kind()
    held = holder(model)
    fast = jaxmps.accelerate((lambda f, x: f(x)) if is_argument else held)
    for weight in (1.0, 5.0):
        if kind is Scaled:
            model.weight[...] = jnp.asarray(weight)
        else:
            model.weight = weight
        y = under(lambda x: fast(held, x) if is_argument else fast(x))(x)
        assert_trees_close(y, rms(x) * weight)


def test_a_method_of_a_model_is_compiled_once(x):
    traced, model = [], Scaled()
    fast = jaxmps.accelerate(lambda encode, x: traced.append(encode.__self__) or encode(x))
    for weight in (1.0, 2.0, 3.0):
        model.weight[...] = jnp.asarray(weight)
        fast(model.encode, x)
    assert [*map(type, traced)] == [Scaled]


class Recording(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        nnx.update(self, jax.tree.map(jnp.float64, nnx.state(self)))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        self.attention = nnx.MultiHeadAttention(1, 4, decode=True, rngs=nnx.Rngs(2))
        self.calls = 0

    def __call__(self, x):
        self.input = nnx.Intermediate(x)
        return self.dropout(self.norm(x))


def assert_same_models(ours, theirs):
    states = [nnx.state(model, nnx.Not(nnx.RngKey)) for model in (ours, theirs)]
    assert jax.tree.structure(states[0]) == jax.tree.structure(states[1])
    assert_trees_close(*states)
    assert (ours.calls, ours.dropout.deterministic) == (theirs.calls, theirs.dropout.deterministic)


@may_run_as_written
@pytest.mark.parametrize("given_as", ["function", "method", "argument", "closure"])
def test_an_nnx_module_changes_as_it_would(x, given_as):
    ours, theirs = Recording(), Recording()
    function, *args = {
        "function": [ours],
        "method": [ours.__call__],
        "argument": [lambda models, x: models["a"](x), {"a": ours, "again": ours}],
        "closure": [lambda x: ours(x)],
    }[given_as]
    fast = jaxmps.accelerate(function)
    if given_as != "closure":
        assert outcomes(function, *args, x) == {"batch_norm": 1}
    for mode in ("train", "train", "eval"):
        for model in (ours, theirs):
            getattr(model, mode)()
        assert_trees_close(fast(*args, x), theirs(x))
    assert_same_models(ours, theirs)


def count(model):
    model.calls += 1


def tie(model):
    model.norm.bias = model.norm.scale


CHANGES = {
    "pop": lambda model: jax.tree.leaves(nnx.pop(model, nnx.Intermediate)),
    "eval": lambda model: model.eval(),
    "count": count,
    "init_cache": lambda model: model.attention.init_cache((1, 3, 4)),
    "tie": tie,
    "delete": lambda model: delattr(model, "input"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_of_structure_are_carried_back(x, name):
    def function(model, x):
        return model(x), CHANGES[name](model)

    ours, theirs = Recording(), Recording()
    ours(x), theirs(x)
    norm, fast = ours.norm, jaxmps.accelerate(function)
    for _ in range(2):
        assert_trees_close(fast(ours, x), function(theirs, x))
        assert_same_models(ours, theirs)
    assert ours.norm is norm and (norm.bias is norm.scale) == (name == "tie")


def test_a_returned_model_keeps_its_ties_and_its_identity(x):
    def function(model, x):
        fresh = Recording()
        tie(fresh)
        return model(x), model, fresh

    model, fast = Scaled(), jaxmps.accelerate(function)
    for _ in range(2):
        _, same, fresh = fast(model, x)
        assert same is model and fresh.norm.bias is fresh.norm.scale


def test_a_model_that_is_only_read_may_belong_to_an_outer_trace(x):
    model = Scaled()
    gradient = jax.jit(jax.grad(lambda x: jaxmps.accelerate(model)(x)[0, 0]))(x)
    assert_trees_close(gradient, jax.grad(lambda x: model(x)[0, 0])(x))


@pytest.mark.parametrize("under", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_changes_to_dicts_and_lists_are_carried_back(x, under):
    def function(batch, log):
        y = rms(batch.pop("x"))
        log["history"].append(y)
        log["steps"] += 1
        return y

    def twice(function, x):
        log = dict(history=(history := []), steps=0)
        batches = [dict(x=x, other=1), dict(x=-x, other=1)]
        results = [function(batch, log) for batch in batches]
        assert log["history"] is history and log["steps"] == 2 and batches == [{"other": 1}] * 2
        return results, history

    actual = under(functools.partial(twice, jaxmps.accelerate(function)))(x)
    assert_trees_close(actual, twice(function, x))


def test_explain_changes_nothing(x):
    model, log = Recording(), []
    jaxmps.explain(lambda model, log, x: log.append(model(x)) or count(model), model, log, x)
    assert log == []
    assert_same_models(model, Recording())


def test_a_change_to_another_pytree_is_refused(x):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Running:
        mean: jax.Array

    def function(running, x):
        running.mean += rms(x)

    with pytest.raises(TypeError, match=r"accelerate: .* changes a pytree argument in place"):
        jaxmps.accelerate(function)(Running(x), x)


def test_an_array_that_is_stored_in_an_object_is_refused(x):
    def function(model, x):
        model.weight = model(x).sum()

    model = Plain()
    with pytest.raises(TypeError, match=r"accelerate: .* stores an array in .* type Plain"):
        jax.jit(lambda x: jaxmps.accelerate(function)(model, x))(x)
    assert model.weight == 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@pytest.mark.parametrize(
    "wrap", [Hashed, Frozen, lambda y: lambda: y, lambda y: SimpleNamespace(y=y)]
)
def test_a_result_that_is_no_pytree_is_refused(x, wrap):
    with pytest.raises(TypeError, match=r"accelerate: the function returns an object of type"):
        jaxmps.accelerate(lambda x: wrap(rms(x)))(x)


def test_a_repeated_call_is_not_traced_again(x):
    traced = []
    fast = jaxmps.accelerate(lambda x, factor: traced.append(factor) or rms(x) * factor)
    for factor in (1, 1, 1.0, True, 1, 0.0, -0.0, float("nan"), float("nan")):
        fast(x, factor)
    assert [*map(repr, traced)] == ["1", "1.0", "True", "0.0", "-0.0", "nan"]


@pytest.mark.parametrize("number", [float, int])
def test_a_number_that_keeps_changing_compiles_only_a_few_programs(x, number):
    traced = []

    def function(x, factor):
        traced.extend([factor] * isinstance(x, jax.core.Tracer))
        return rms(x) * factor

    fast = jaxmps.accelerate(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for factor in map(number, [*range(30), 0]):
            np.testing.assert_allclose(fast(x, factor), rms(x) * factor, rtol=1e-12)
    assert traced == [*range(8)]
    assert ["run as written" in str(warning.message) for warning in caught] == [True]
    # Under jit there is nothing to pile up.
    assert "jaxmps" in str(jax.make_jaxpr(lambda x: fast(x, number(99)))(x))


def test_accelerated_functions_nest(x):
    inner = jaxmps.accelerate(lambda model, x: (count(model), model(x)))
    outer = jaxmps.accelerate(lambda model, x: (inner(model, x), model.eval(), inner(model, x)))
    ours, theirs = Recording(), Recording()
    outer(ours, x)
    count(theirs), theirs(x), theirs.eval(), count(theirs), theirs(x)
    assert_same_models(ours, theirs)


def test_a_model_can_be_made_inside():
    def build():
        tie(model := Recording())
        return model

    model = jaxmps.accelerate(build)()
    assert model.norm.bias is model.norm.scale


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("framework", ["linen", "linen, partial", "equinox"])
def test_the_frameworks_models_are_compiled_outside_jit(x, framework):
    attention = nn.MultiHeadDotProductAttention(2, kernel_init=nn.initializers.he_normal())
    model = nn.Sequential([nn.Dense(4, dtype=jnp.float64), nn.relu, nn.LayerNorm(), attention])
    with jax.numpy_rank_promotion("allow"):
        variables = model.init(jax.random.key(0), x)
        function, *args = {
            "linen": (model.apply, variables, x),
            "linen, partial": (functools.partial(model.apply, variables), x),
            "equinox": (eqx.nn.MLP(4, 4, 4, 1, jax.nn.gelu, key=jax.random.key(0)), x[0]),
        }[framework]
        assert_trees_close(jaxmps.accelerate(function)(*args), function(*args))


def test_without_jit_the_function_sees_concrete_arrays(x):
    with jax.disable_jit():
        assert jaxmps.accelerate(lambda x: float(rms(x).sum()))(x) == rms(x).sum()
