"""Apple's optimisers (MPSNNOptimizers.h) as optax transformations.

Do not reorder a chain or rename a state's fields: saved files identify arrays by them.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypedDict, TypeVar, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._checks import Checker
from .._jax.arrays import Tree
from ._immutable import ArrayTree
from ._protocol import Optimizer

if TYPE_CHECKING:
    from optax import GradientTransformation

LearningRate = float | Callable[[jax.Array], ArrayLike]

_State = TypeVar("_State")


class Preparation(TypedDict, total=False):
    """The clipping, rescaling and regularisation options of every optimiser. See `sgd`."""

    gradient_clip_min: float | None
    gradient_clip_max: float | None
    gradient_rescale: float
    regularization_type: str | None
    regularization_scale: float


def _optax(check: Checker) -> ModuleType:
    try:
        import optax
    except ImportError as error:
        raise ImportError(f"jaxmps.{check.function} needs optax: pip install optax") from error
    return optax


def _prepare(check: Checker, options: Preparation) -> "GradientTransformation":
    """Clips the gradient, rescales it, and then adds the regularisation term."""
    for name in options:
        if name not in Preparation.__annotations__:
            known = ", ".join(Preparation.__annotations__)
            raise check.type_error(f"got the unknown option {name!r}; the shared ones are {known}")
    low = check.limit("gradient_clip_min", options.get("gradient_clip_min"))
    high = check.limit("gradient_clip_max", options.get("gradient_clip_max"))
    if low is not None and high is not None and low > high:
        raise check.value_error(
            f"gradient_clip_min must not exceed gradient_clip_max; got {low} and {high}"
        )
    rescale = check.number("gradient_rescale", options.get("gradient_rescale", 1.0))
    strength = check.number("regularization_scale", options.get("regularization_scale", 0.0))
    penalty = options.get("regularization_type")

    optax = _optax(check)
    clip = optax.stateless_with_tree_map(lambda gradient, _: jnp.clip(gradient, low, high))
    steps = [clip, optax.scale(rescale)]
    if penalty is None:
        return optax.chain(*steps)
    decay = optax.add_decayed_weights(strength)
    if check.choice("regularization_type", penalty, ("l1", "l2")) == "l2":
        return optax.chain(*steps, decay)

    def decay_by_sign(
        updates: Tree, state: _State, params: Tree | None = None
    ) -> tuple[Tree, _State]:
        return decay.update(updates, state, jax.tree.map(jnp.sign, params))

    return optax.chain(*steps, optax.GradientTransformation(decay.init, decay_by_sign))


def _scale_by_rate(
    check: Checker, learning_rate: LearningRate, flip_sign: bool = True
) -> "GradientTransformation":
    """Scales by the learning rate, or by the one that `optimizer_step` passes."""
    if not callable(learning_rate):
        learning_rate = check.number("learning_rate", learning_rate)
    optax = _optax(check)
    own = optax.scale_by_learning_rate(learning_rate, flip_sign=flip_sign)

    def update(
        updates: Tree,
        state: _State,
        params: Tree | None = None,
        *,
        jaxmps_rate: jax.Array | None = None,
        **others: object,
    ) -> tuple[Tree, _State]:
        scaled, state = own.update(updates, state, params)
        if jaxmps_rate is None:
            return scaled, state
        factor = -jaxmps_rate if flip_sign else jaxmps_rate
        return jax.tree.map(lambda g: factor.astype(g.dtype) * g, updates), state

    return optax.GradientTransformationExtraArgs(own.init, update)


def _chain(check: Checker, *steps: "GradientTransformation") -> "GradientTransformation":
    """Marks the chain as accepting `jaxmps_rate`, which other optimisers would silently ignore."""
    optimizer = _optax(check).chain(*steps)
    optimizer.update.takes_jaxmps_rate = True
    return optimizer


def takes_a_rate(optimizer: Optimizer) -> bool:
    return hasattr(optimizer.update, "takes_jaxmps_rate")


@functools.partial(jax.jit, static_argnums=0)
def optimizer_step(
    optimizer: Optimizer, rate: jax.Array | None, state: _State, values: Tree, gradients: Tree
) -> tuple[Tree, _State]:
    """Returns the new values and state. If `rate` is None, the optimiser uses its own."""
    gradients = jax.tree.map(lambda value, g: g.astype(value.dtype), values, gradients)
    override = {} if rate is None else dict(jaxmps_rate=rate)
    updates, state = optimizer.update(gradients, state, values, **override)
    return jax.tree.map(lambda value, u: (value + u).astype(value.dtype), values, updates), state


def _decay_rate(check: Checker, name: str, value: float) -> float:
    rate = check.number(name, value, 0, 1)
    if rate == 1:
        raise check.value_error(f"{name} must be less than 1; got {value}")
    return rate


def sgd(
    learning_rate: LearningRate = 1e-3,
    *,
    momentum_scale: float = 0.0,
    use_nesterov_momentum: bool = False,
    **options: Unpack[Preparation],
) -> "GradientTransformation":
    """MPSNNOptimizerStochasticGradientDescent. `learning_rate` may be an optax schedule.

    With momentum, `m = momentum_scale * m + learning_rate * g` and `value -= m`. With Nesterov's,
    `m = momentum_scale * m + g` and `value -= learning_rate * (g + momentum_scale * m)`.

    Every optimiser here first prepares the gradient g, with these options and in this order:

    - `gradient_clip_min`, `gradient_clip_max`: limits for each element; by default none.
    - `gradient_rescale`: a factor; by default 1.
    - `regularization_type`: None, "l2" to add `regularization_scale * value`, or "l1" to add
      `regularization_scale * sign(value)`. That scale is by default 0.
    """
    check = Checker("mps.sgd")
    optax, prepare = _optax(check), _prepare(check, options)
    momentum_scale = check.number("momentum_scale", momentum_scale)
    if momentum_scale == 0:
        return _chain(check, prepare, _scale_by_rate(check, learning_rate))
    momentum = optax.trace(momentum_scale, nesterov=use_nesterov_momentum)
    if use_nesterov_momentum:
        return _chain(check, prepare, momentum, _scale_by_rate(check, learning_rate))
    return _chain(
        check, prepare, _scale_by_rate(check, learning_rate, False), momentum, optax.scale(-1)
    )


def rmsprop(
    learning_rate: LearningRate = 1e-3,
    *,
    decay: float = 0.9,
    epsilon: float = 1e-8,
    **options: Unpack[Preparation],
) -> "GradientTransformation":
    """MPSNNOptimizerRMSProp, which adds epsilon outside the root. See `sgd` for the options."""
    check = Checker("mps.rmsprop")
    optax = _optax(check)
    scale = optax.scale_by_rms(
        _decay_rate(check, "decay", decay),
        check.number("epsilon", epsilon, low=0),
        eps_in_sqrt=False,
    )
    return _chain(check, _prepare(check, options), scale, _scale_by_rate(check, learning_rate))


class AdamState(NamedTuple):
    """The state of `adam`. The moments are pytrees like the parameters."""

    time_step: jax.Array
    momentum: ArrayTree
    velocity: ArrayTree
    maximum_velocity: ArrayTree


def _one_minus_power(rate: float, step: jax.Array) -> jax.Array:
    # 1 - 0.999**step would be accurate to only four digits in float32.
    return -jnp.expm1(step * (math.log(rate) if rate else -math.inf))


def adam(
    learning_rate: LearningRate = 1e-3,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    time_step: int = 0,
    amsgrad: bool = False,
    **options: Unpack[Preparation],
) -> "GradientTransformation":
    """MPSNNOptimizerAdam. See `sgd` for the options.

    Unlike `optax.adam`, it adds epsilon to the root of the velocity before correcting its bias.
    `amsgrad` divides by the largest velocity so far, as passing MPS a maximum-velocity vector does.
    """
    check = Checker("mps.adam")
    optax = _optax(check)
    beta1, beta2 = _decay_rate(check, "beta1", beta1), _decay_rate(check, "beta2", beta2)
    epsilon = check.number("epsilon", epsilon, low=0)
    check.number("time_step", check.integer("time_step", time_step), 0, 2**31 - 1)

    def init(params: ArrayTree) -> AdamState:
        momentum, velocity, maximum = (optax.tree_utils.tree_zeros_like(params) for _ in range(3))
        return AdamState(jnp.int32(time_step), momentum, velocity, maximum if amsgrad else None)

    def update(updates: Tree, state: AdamState, _: object = None) -> tuple[Tree, AdamState]:
        step = optax.safe_increment(state.time_step)
        momentum = optax.tree_utils.tree_update_moment(updates, state.momentum, beta1, 1)
        velocity = optax.tree_utils.tree_update_moment(updates, state.velocity, beta2, 2)
        maximum = jax.tree.map(jnp.maximum, state.maximum_velocity, velocity) if amsgrad else None
        correction = jnp.sqrt(_one_minus_power(beta2, step)) / _one_minus_power(beta1, step)
        updates = jax.tree.map(
            lambda m, v: correction.astype(m.dtype) * m / (jnp.sqrt(v) + epsilon),
            momentum,
            maximum if amsgrad else velocity,
        )
        return updates, AdamState(step, momentum, velocity, maximum)

    scale = optax.GradientTransformation(init, update)
    return _chain(check, _prepare(check, options), scale, _scale_by_rate(check, learning_rate))
