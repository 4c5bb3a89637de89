"""Data sources, their updates and Apple's optimisers."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from harness import assert_close, normal, wide

from jaxmps import mps

pytestmark = pytest.mark.usefixtures("native_backend")

PREPARATIONS = [
    {},
    dict(
        gradient_clip_min=-0.5,
        gradient_clip_max=0.8,
        gradient_rescale=3.0,
        regularization_type="l2",
        regularization_scale=-0.3,
    ),
    dict(gradient_clip_max=0.2, regularization_type="l1", regularization_scale=0.3),
]


def apples_steps(name, v, gradients, rates, **o):
    """The formulas of MPSNNOptimizers.h."""
    m = q = largest = 0
    mu, b1, b2 = o.get("momentum_scale", 0), o.get("beta1", 0.9), o.get("beta2", 0.999)
    rho, eps = o.get("decay", 0.9), o.get("epsilon", 1e-8)
    for n, (g, rate) in enumerate(zip(gradients, rates, strict=True), 1 + o.get("time_step", 0)):
        g = np.clip(g, o.get("gradient_clip_min", -np.inf), o.get("gradient_clip_max", np.inf))
        penalty = {None: 0, "l1": np.sign(v), "l2": v}[o.get("regularization_type")]
        g = g * o.get("gradient_rescale", 1) + o.get("regularization_scale", 0) * penalty
        if name == "sgd" and o.get("use_nesterov_momentum"):
            m = mu * m + g
            v = v - rate * (g + mu * m)
        elif name == "sgd":
            m = mu * m + rate * g
            v = v - m
        elif name == "rmsprop":
            q = rho * q + (1 - rho) * g**2
            v = v - rate * g / (np.sqrt(q) + eps)
        else:
            m, q = b1 * m + (1 - b1) * g, b2 * q + (1 - b2) * g**2
            largest = np.maximum(largest, q) if o.get("amsgrad") else q
            v = v - rate * np.sqrt(1 - b2**n) / (1 - b1**n) * m / (np.sqrt(largest) + eps)
    return v


@pytest.mark.parametrize(
    "name, options, preparation",
    [
        ("sgd", {}, 1),
        ("sgd", dict(momentum_scale=0.8), 2),
        ("sgd", dict(momentum_scale=0.8, use_nesterov_momentum=True), 1),
        ("rmsprop", {}, 0),
        ("rmsprop", dict(decay=0.6, epsilon=0.1), 1),
        ("adam", {}, 0),
        ("adam", dict(beta1=0, epsilon=0.1, time_step=3), 2),
        ("adam", dict(beta2=0.5, epsilon=0.1, amsgrad=True), 1),
    ],
)
def test_optimizers_follow_apples_formulas(rng, name, options, preparation):
    options = options | PREPARATIONS[preparation]
    start, gradients = normal(rng, 7), normal(rng, (6, 7))
    # A changing rate tells momentum's two forms apart. Without options, the default one is tested.
    rates = 0.5 / np.arange(1, 7) if options else np.full(6, 1e-3)
    optimizer = getattr(mps, name)(*([lambda n: 0.5 / (n + 1)] if options else []), **options)

    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (carry[0] + updates, state), updates

    _, updates = jax.lax.scan(step, (start, optimizer.init(start)), gradients)
    expected = apples_steps(name, *wide((start, gradients)), rates, **options)
    assert_close(updates.sum(0), expected - start, scale=0)


@pytest.fixture
def trained(rng):
    """A source, its kernel, and the states after a gradient pass."""
    source = mps.InstanceNormalizationDataSource(
        normal(rng, 4), normal(rng, 4), label="style", optimizer=optax.sgd(0.1, momentum=0.5)
    )
    norm, x = mps.InstanceNormalization(source), normal(rng, (3, 2, 5, 4))
    return source, norm, norm.gradient(normal(rng, x.shape), x, norm(x)[1])[1]


def test_the_device_update_sums_the_images_and_leaves_the_kernel_alone(trained):
    source, norm, states = trained
    gamma, beta = wide((source.gamma, source.beta))
    dgamma, dbeta = (g.sum(0) for g in wide((states.gradient_for_gamma, states.gradient_for_beta)))
    update = jax.jit(lambda source, states: source.update_gamma_and_beta(states))
    for given in states, list(states), [states[:1], states[1:]]:
        new, stepped = update(source, given)
        assert_close(new.gamma, gamma - 0.1 * dgamma)
        assert_close(new.beta, beta - 0.1 * dbeta)
    np.testing.assert_array_equal(norm.gamma, gamma)
    np.testing.assert_array_equal(norm.reload_gamma_and_beta(new).beta, stepped.beta)
    assert_close(update(stepped, states)[0].gamma, gamma - 0.25 * dgamma)
    assert (norm.label, source.number_of_feature_channels) == ("style", 4)


def test_the_host_update_says_whether_to_reload(trained):
    source, norm, states = trained
    changed, stepped = source.update_gamma_and_beta_on_host(states)
    assert changed is True
    expected = source.update_gamma_and_beta(states)[0]
    np.testing.assert_array_equal(norm.reload_from_data_source(stepped).gamma, expected.gamma)

    frozen = source.replace(optimizer=None)
    assert frozen.update_gamma_and_beta_on_host(states) == (False, frozen)
    assert frozen.update_gamma_and_beta(states) == (None, frozen)
    assert norm.reload_gamma_and_beta(None) is norm


def test_a_missing_beta_is_not_trained(trained):
    source, _, states = trained
    source = mps.InstanceNormalizationDataSource(source.gamma, None, optimizer=mps.adam())
    new, source = source.update_gamma_and_beta(states)
    assert new.beta is None and source.beta is None
    assert mps.InstanceNormalization(source).reload_gamma_and_beta(new).beta is None


def test_running_statistics(rng):
    x, old = normal(rng, (3, 2, 5, 4), mean=2), np.full(4, 3.0)
    source = mps.BatchNormalizationDataSource(None, None, old, 2 * old)
    bn = mps.BatchNormalization(source)
    state = bn.statistics(x, bn.result_state())
    new, _ = jax.jit(lambda source, state: source.update_mean_and_variance(state))(source, state)
    changed, stepped = source.update_mean_and_variance_on_host(state)
    assert changed
    for reloaded in (
        bn.reload_mean_and_variance(new),
        bn.reload_mean_and_variance_from_data_source(stepped),
    ):
        assert_close(reloaded.mean, 2.7 + 0.1 * wide(x).mean((0, 1, 2)))
        assert_close(reloaded.variance, 5.4 + 0.1 * wide(x).var((0, 1, 2)))
    np.testing.assert_array_equal(bn.reload_gamma_and_beta_from_data_source(stepped).mean, old)


def test_copy_to_another_device(trained):
    source, _, states = trained
    source, device = source.update_gamma_and_beta(states)[1], jax.devices("cpu")[2]
    copy = source.copy(device)
    for new, old in zip(jax.tree.leaves(copy), jax.tree.leaves(source), strict=True):
        assert new.devices() == {device}
        np.testing.assert_array_equal(new, old)
    assert copy.label == "style" and len(jax.tree.leaves(copy)) == 4
    source.copy().gamma.delete()
    assert np.isfinite(source.gamma).all()


class FromDisk:
    """A source whose arrays exist only between load and purge."""

    number_of_feature_channels, label, beta = 2, None, None

    def __init__(self, loads=True):
        self.loads, self.calls = loads, []

    def load(self):
        self.calls.append("load")
        self.gamma = np.float32([2, 3])
        return self.loads

    def purge(self):
        self.calls.append("purge")
        self.gamma[:] = np.nan


def test_any_object_can_be_a_data_source():
    source = FromDisk()
    norm = mps.InstanceNormalization(source).reload_from_data_source(source)
    assert source.calls == ["load", "purge"] * 2
    assert isinstance(source, mps.NormalizationDataSource)
    assert norm.gamma.tolist() == [2, 3] and norm.epsilon == np.finfo(np.float32).tiny

    source = FromDisk(loads=False)
    with pytest.raises(ValueError, match=r"FromDisk.load\(\) returned False"):
        mps.InstanceNormalization(source)
    assert source.calls == ["load", "purge"]


def test_optax_is_needed_only_for_its_optimizers():
    program = "import sys; sys.modules['optax'] = None; from jaxmps import mps; mps.adam()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("jaxmps.mps.adam needs optax: pip install optax\n")


def batch_source():
    return mps.BatchNormalizationDataSource([1], [0], [0], [1], optimizer=mps.sgd())


def empty_state():
    return mps.BatchNormalization(batch_source()).result_state()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda *_: mps.InstanceNormalizationDataSource([1, 1], [0]), "beta must .* each of the 2"),
        (lambda *_: mps.InstanceNormalizationDataSource(None, None), "number_of_feature_channels"),
        (lambda *_: mps.GroupNormalizationDataSource([1] * 4, None, 3), "divisor of the 4"),
        (lambda *_: mps.BatchNormalizationDataSource([1], [0], [0]), "both be given"),
        (lambda *_: mps.FunctionDataSource({"n": 3}), r"parameters\['n'\] must hold floats"),
        (lambda source, *_: source.replace(optimizer=mps.adam), "optimizer must be an optax"),
        (lambda s, _, states: jax.jit(s.update_gamma_and_beta_on_host)(states), "concrete"),
        (lambda s, norm, _: s.update_gamma_and_beta(norm(np.ones((3, 2, 5, 4)))[1]), "gradient"),
        (lambda s, _, states: batch_source().update_gamma_and_beta(states), "1 feature channels"),
        (lambda *_: batch_source().update_gamma_and_beta(empty_state()), "statistics_gradient"),
        (lambda *_: batch_source().update_gamma_and_beta([empty_state()] * 2), "one state"),
        (lambda *_: batch_source().update_mean_and_variance(empty_state()), r"statistics\("),
        (
            lambda *_: mps.FunctionDataSource(1.0, optimizer=mps.sgd()).update_parameters(1.0),
            "pass a FunctionState",
        ),
        (lambda *_: mps.adam(beta2=1), "beta2 must be less than 1"),
        (lambda *_: mps.sgd(regularization_type="L2"), "must be one of 'l1', 'l2'"),
        (lambda *_: mps.sgd(gradient_clip_min=1, gradient_clip_max=0), "must not exceed"),
        (lambda *_: mps.rmsprop(weight_decay=1), "unknown option 'weight_decay'"),
    ],
)
def test_errors(trained, call, message):
    with pytest.raises((TypeError, ValueError), match=f"jaxmps.mps.*{message}"):
        call(*trained)
