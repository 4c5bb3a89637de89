"""Ways in which people write a language model's loss. Each takes hidden states, weights and labels.

The labels have the shape (batch, length), and 0 is the label of padding.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import common_utils
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.nn import log_softmax, logsumexp

ce = optax.softmax_cross_entropy_with_integer_labels
dense_ce = optax.softmax_cross_entropy


def picked(x, y):
    return jnp.take_along_axis(x, y[..., None], -1)[..., 0]


def one_hot(z, y):
    return jax.nn.one_hot(y, z.shape[-1], dtype=z.dtype)


def masked_mean(terms, y):
    return (terms * (y > 0)).sum() / (y > 0).sum()


def accuracy(z, y):
    return (z.argmax(-1) == y).mean(dtype=z.dtype)


def on_and_off(z, y, on=0.875):
    """Both values are exact in the float32 that flax's function returns."""
    return common_utils.onehot(y, z.shape[-1], on, (1 - on) / 4096)


def by_comparison(z, y, arange=jnp.arange):
    is_label = y[..., None] == arange(z.shape[-1])[None, None]
    return -(jnp.where(is_label, 0.9, 0.1 / z.shape[-1]) * log_softmax(z)).sum(-1).mean()


def by_flat_index(z, y, arange=jnp.arange):
    log_p = log_softmax(z.reshape(-1, z.shape[-1]))
    return -log_p[arange(y.size), y.ravel()].mean()


def by_three_indices(z, y):
    batch, length = y.shape
    return -log_softmax(z)[jnp.arange(batch)[:, None], jnp.arange(length)[None], y].mean()


def by_hand(z, y, stop=jnp.positive):
    shifted = z - stop(z.max(-1, keepdims=True))
    return (jnp.log(jnp.exp(shifted).sum(-1)) - picked(shifted, y)).mean()


def with_z_loss(z, y):
    normalizer = logsumexp(z, -1, keepdims=True)
    penalties = 1e-2 * lax.square(normalizer[..., 0])
    terms = -(one_hot(z, y) * (z - normalizer)).sum(-1) + penalties
    return masked_mean(terms, y)


def smoothed_apart(z, y):
    log_p = log_softmax(z)
    return -(0.9 * picked(log_p, y) + 0.1 * log_p.mean(-1)).mean()


def preference(z, y):
    """DPO: the first half of the batch is preferred to the second."""
    log_p = picked(z[:, 1:-1], y[:, 2:]) - logsumexp(z[:, 1:-1], -1)
    chosen, rejected = jnp.split((log_p * (y[:, 2:] > 0)).sum(-1), 2)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


def focal(z, y):
    log_p = picked(log_softmax(z), y)
    return -((1 - jnp.exp(log_p)) ** 2 * log_p).mean()


def real_classes(z):
    return jnp.arange(z.shape[-1])[None, None] < z.shape[-1] - 2


# The loss is a weighted sum of each position's numbers.
WEIGHTED_SUMS = {
    "optax": lambda z, y: ce(z, y).mean(),
    # Labels that are indices in disguise.
    "flax's onehot": lambda z, y: dense_ce(z, common_utils.onehot(y, z.shape[-1])).mean(),
    "on and off values": lambda z, y: masked_mean(dense_ce(z, on_and_off(z, y)), y),
    "a comparison": by_comparison,
    "a comparison with numpy's range": lambda z, y: by_comparison(z, y, np.arange),
    "smoothing by 0": lambda z, y: dense_ce(z, optax.smooth_labels(one_hot(z, y), 0.0)).mean(),
    "smoothing": lambda z, y: dense_ce(z, optax.smooth_labels(one_hot(z, y), 0.1)).mean(),
    "smoothing apart": smoothed_apart,
    "traced smoothing": lambda z, y: dense_ce(
        z, one_hot(z, y) * (1 - 0.1 * (y > 2)[..., None]) + 0.01 * (y > 2)[..., None]
    ).mean(),
    # The same cross entropy.
    "picked minus log-sum-exp": lambda z, y: -(picked(z, y) - logsumexp(z, -1)).mean(),
    "one-hot times a difference": lambda z, y: (
        -(one_hot(z, y) * (z - logsumexp(z, -1, keepdims=True))).sum(-1).mean()
    ),
    "one-hot times the logits": lambda z, y: (
        logsumexp(z, -1) - (one_hot(z, y) * z).sum(-1)
    ).mean(),
    "one sum over all axes": lambda z, y: (
        -jnp.sum(
            log_softmax(z[:, :-1])
            * (one_hot(z, y[:, 1:]) * (y[:, 1:] > 0).astype(z.dtype)[..., None])
        )
    ),
    "flat logits": lambda z, y: ce(z.reshape(-1, z.shape[-1]), y.ravel()).mean(),
    "a flat index": by_flat_index,
    "a flat index with numpy's range": lambda z, y: by_flat_index(z, y, np.arange),
    "three indices": by_three_indices,
    "indexing under vmap": lambda z, y: (
        -jax.vmap(jax.vmap(lambda z, y: log_softmax(z)[y]))(z, y).mean()
    ),
    "vmap over the second axis": lambda z, y: jax.vmap(ce, 1)(z, y).mean(),
    "an einsum": lambda z, y: -jnp.einsum("btv,btv->bt", one_hot(z, y), log_softmax(z)).mean(),
    "an einsum of all axes": lambda z, y: -jnp.einsum("btv,btv->", log_softmax(z), one_hot(z, y)),
    "a select": lambda z, y: -jnp.where(one_hot(z, y) == 1, log_softmax(z), 0).sum(),
    "optax's where": lambda z, y: ce(z, y, where=y > 0).mean(),
    "optax's where, broadcast": lambda z, y: ce(
        z, y, where=jnp.broadcast_to((y > 0)[..., None], z.shape)
    ).sum(),
    "optax's where, one-hot": lambda z, y: dense_ce(z, one_hot(z, y), where=y > 0).mean(),
    "optax's safe loss": lambda z, y: optax.losses.safe_softmax_cross_entropy(
        z, one_hot(z, y)
    ).sum(),
    "by hand": by_hand,
    "the log of a softmax": lambda z, y: -jnp.log(picked(jax.nn.softmax(z), y)).mean(),
    "a log-softmax twice": lambda z, y: ce(log_softmax(z), y).mean(),
    "a slice of the log-softmax": lambda z, y: -picked(log_softmax(z)[:, :-1], y[:, 1:]).mean(),
    "a dot product with a mask": lambda z, y: jnp.vdot(ce(z, y), (y > 0).astype(z.dtype)),
    "a mean for each sequence": lambda z, y: (
        (ce(z, y) * (y > 0)).sum(1) / jnp.maximum((y > 0).sum(1), 1)
    ).mean(),
    # Something else from the logits.
    "a z-loss": lambda z, y: ce(z, y).mean() + 1e-2 * (logsumexp(z, -1) ** 2).mean(),
    "a z-loss in the terms": with_z_loss,
    "a z-loss of all positions": lambda z, y: (
        ce(z[:, :-1], y[:, 1:]).mean() + 1e-2 * jnp.square(logsumexp(z, -1)).mean()
    ),
    "the terms too": lambda z, y: (lambda terms: (terms.mean(), terms))(ce(z, y)),
    "the mean logit too": lambda z, y: (ce(z, y).mean(), z.mean()),
    "a perplexity": lambda z, y: (lambda mean: (mean, jnp.exp(mean)))(ce(z, y).mean()),
    # A step between the matmul and the loss.
    "the root of the width": lambda z, y: ce(z / jnp.sqrt(z.dtype.type(32)), y).mean(),
    "a temperature": lambda z, y: ce(z / 0.7, y).mean(),
    "a temperature twice": lambda z, y: (logsumexp(z / 0.7, -1) - picked(z / 0.7, y)).mean(),
    "a traced temperature": lambda z, y: ce(z / (1 + (y > 0).mean(dtype=z.dtype)), y).mean(),
    "a temperature and a cap": lambda z, y: ce(3 * jnp.tanh(z / 2) / 0.7, y).mean(),
    "smoothing and a cap": lambda z, y: dense_ce(2 * jnp.tanh(z / 2), on_and_off(z, y)).mean(),
    "a name": lambda z, y: ce(checkpoint_name(z, "logits"), y).mean(),
    "masked padding classes": lambda z, y: ce(jnp.where(real_classes(z), z, -1e9), y // 2).mean(),
    "sliced padding classes": lambda z, y: ce(z[..., :-2], y // 2).mean(),
}
WITH_ARGMAX = {
    "an accuracy": lambda z, y: (ce(z, y).mean(), accuracy(z, y)),
    "an accuracy first": lambda z, y: (accuracy(lax.stop_gradient(z), y), ce(z, y).mean())[::-1],
    "an accuracy before a temperature": lambda z, y: (ce(z * 2, y).mean(), accuracy(z, y)),
    "an accuracy of probabilities": lambda z, y: (ce(z, y).mean(), accuracy(jax.nn.softmax(z), y)),
    "an accuracy of all positions": lambda z, y: (ce(z[:, :-1], y[:, 1:]).mean(), accuracy(z, y)),
    "an accuracy beside flat logits": lambda z, y: (
        ce(z[:, :-1].reshape(-1, z.shape[-1]), y[:, 1:].ravel()).mean(),
        accuracy(z[:, :-1], y[:, 1:]),
    ),
}
# The loss is some other function of those numbers.
OTHERS = {
    "the terms": ce,
    "sums by sequence": preference,
    "a focal loss": focal,
}


def returning_logits(z, y):
    return ce(z, y).mean(), z
