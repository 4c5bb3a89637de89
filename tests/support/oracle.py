"""Every operation and its gradients in float64 NumPy. Shares no code with jaxmps."""

import numpy as np
from scipy import special


def sum_to(array, shape):
    array = np.asarray(array)
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True).reshape(shape)


def activation_and_slope(z, activation):
    name, leak = activation if isinstance(activation, tuple) else (activation, 0.01)
    if name is None:
        return z, np.ones_like(z)
    if name == "relu":
        return np.maximum(z, 0), 1.0 * (z > 0)
    if name == "relu6":
        return np.clip(z, 0, 6), 1.0 * ((z > 0) & (z < 6))
    if name == "leaky_relu":
        return np.where(z >= 0, z, leak * z), np.where(z >= 0, 1, leak)
    if name == "gelu_exact":
        return z * special.ndtr(z), special.ndtr(z) + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    if name == "hard_swish":
        return z * np.clip(z + 3, 0, 6) / 6, np.where(np.abs(z) < 3, (2 * z + 3) / 6, z > 0)
    if name == "silu":
        s = special.expit(z)
        return z * s, s + z * s * (1 - s)
    c = np.sqrt(2 / np.pi)
    t = np.tanh(c * (z + 0.044715 * z**3))
    return z * (1 + t) / 2, (1 + t) / 2 + z * (1 - t * t) * c * (1 + 3 * 0.044715 * z * z) / 2


def activate(x, activation, bias=0.0, multiplier=1.0):
    """The value, and a function from a cotangent to the gradients."""
    z, is_halved = x + bias, isinstance(multiplier, str)
    order = -1 if is_halved and multiplier == "first_half" else 1
    if is_halved:
        z, multiplier = np.split(z, 2, -1)[::order]
    y, slope = activation_and_slope(z, activation)

    def gradients(dy):
        dz, dmultiplier = dy * multiplier * slope, dy * y
        dx = np.concatenate([dz, dmultiplier][::order], -1) if is_halved else dz
        return dict(x=dx, bias=sum_to(dx, np.shape(bias)), multiplier=dmultiplier)

    return y * multiplier, gradients


class Norm:
    """Batch norm; with `groups`, per-image norm; with `mean` and `variance`, inference."""

    def __init__(
        self,
        x,
        gamma=1.0,
        beta=0.0,
        residual=0.0,
        mean=None,
        variance=None,
        *,
        mask=True,
        groups=None,
        epsilon=1e-5,
        channel_axis=-1,
        activation=None,
    ):
        self.shape, self.axis, self.groups = x.shape, channel_axis % x.ndim, groups
        self.parameter_shapes = np.shape(gamma), np.shape(beta)
        self.frozen = mean is not None
        self.keep = self.arrange(np.broadcast_to(mask, x.shape))
        x = self.arrange(x)
        self.count = self.total(self.keep)
        self.divisor = np.maximum(self.count, 1)
        if self.frozen:
            self.mean, self.variance = mean[:, None], variance[:, None]
        else:
            self.mean = self.total(np.where(self.keep, x, 0)) / self.divisor
            self.variance = self.total(np.where(self.keep, x - self.mean, 0) ** 2) / self.divisor
        self.deviation = np.sqrt(self.variance + epsilon)
        self.standard = (x - self.mean) / self.deviation
        self.gamma = np.asarray(gamma)[..., None]
        self.z = self.restore(self.gamma * self.standard + np.asarray(beta)[..., None]) + residual
        self.y, self.slope = activation_and_slope(self.z, activation)

    def arrange(self, array):
        """As (channels, the rest), or per image (images, channels, the rest)."""
        lead = 1 if self.groups else 0
        moved = np.moveaxis(array, self.axis, lead)
        self.moved_shape = moved.shape
        return moved.reshape(*moved.shape[: lead + 1], np.prod(moved.shape[lead + 1 :], dtype=int))

    def restore(self, array):
        return np.moveaxis(array.reshape(self.moved_shape), 1 if self.groups else 0, self.axis)

    def total(self, array):
        sums = array.sum(-1, keepdims=True)
        if not self.groups:
            return sums
        size = sums.shape[1] // self.groups
        return np.repeat(sums.reshape(len(sums), self.groups, size).sum(2, keepdims=True), size, 1)

    def gradients(self, dy, dmean=0.0, dvariance=0.0):
        dz = dy * self.slope
        g = self.arrange(dz)
        u = g * self.gamma / self.deviation
        to_mean = np.asarray(dmean)[..., None] - self.total(u)
        to_variance = np.asarray(dvariance)[..., None]
        to_variance = to_variance - self.total(u * self.standard) / self.deviation / 2
        through = (to_mean + 2 * to_variance * self.standard * self.deviation) / self.divisor
        return dict(
            x=self.restore(u if self.frozen else u + np.where(self.keep, through, 0)),
            gamma=sum_to((g * self.standard).sum(-1), self.parameter_shapes[0]),
            beta=sum_to(g.sum(-1), self.parameter_shapes[1]),
            residual=dz,
            mean=to_mean[..., 0],
            variance=to_variance[..., 0],
        )


class RowNorm:
    """Layer norm or RMS norm. gamma and beta broadcast to x by NumPy's rule."""

    def __init__(
        self, x, gamma=1.0, beta=0.0, *, centred, axis=-1, epsilon=1e-5, activation=None, mask=True
    ):
        self.axis, self.centred, self.gamma, self.beta = axis, centred, gamma, beta
        self.keep = np.broadcast_to(mask, x.shape)
        self.count = np.maximum(self.keep.sum(axis, keepdims=True), 1)
        gap = x - centred * self.average(np.where(self.keep, x, 0))
        self.deviation = np.sqrt(self.average(np.where(self.keep, gap, 0) ** 2) + epsilon)
        self.standard = gap / self.deviation
        self.z = gamma * self.standard + beta
        self.y, self.slope = activation_and_slope(self.z, activation)

    def average(self, array):
        return array.sum(self.axis, keepdims=True) / self.count

    def gradients(self, dy, dtotal=0.0):
        dz = dy * self.slope
        u = dz * self.gamma / self.deviation
        through = self.centred * self.average(u) + self.standard * self.average(u * self.standard)
        dx = u - np.where(self.keep, through, 0) + dtotal
        return dict(
            x=dx,
            branch=dx,
            gamma=sum_to(dz * self.standard, np.shape(self.gamma)),
            beta=sum_to(dz, np.shape(self.beta)),
        )


def add_branch(x, branch, branch_bias=0.0, branch_scale=1.0, branch_mask=True):
    """The total, and a function from its cotangent to the gradients."""
    kept = np.where(branch_mask, branch + branch_bias, 0)

    def gradients(dtotal):
        dbranch = np.where(branch_mask, dtotal * branch_scale, 0)
        return dict(
            x=dtotal,
            branch=dbranch,
            branch_bias=sum_to(dbranch, np.shape(branch_bias)),
            branch_scale=sum_to(dtotal * kept, np.shape(branch_scale)),
        )

    return x + branch_scale * kept, gradients


def add_norm(x, branch, **arguments):
    """y and the total, and a function from their cotangents to the gradients."""
    parts = {name: arguments.pop(name) for name in [*arguments] if name.startswith("branch_")}
    total, through_sum = add_branch(x, branch, **parts)
    total = total.astype(arguments.pop("total_dtype", "float64")).astype("float64")
    norm = RowNorm(total, **arguments)

    def gradients(dy, dtotal):
        found = norm.gradients(dy, dtotal)
        return found | through_sum(found["x"])

    return norm.y, total, gradients


def _elementwise(kind, y, t, smoothing, epsilon, delta):
    """The term, and its slopes by y and by t."""
    gap = y - t
    if kind == "mean_absolute_error":
        return np.abs(gap), np.sign(gap), -np.sign(gap)
    if kind == "mean_squared_error":
        return gap**2, 2 * gap, -2 * gap
    if kind == "sigmoid_cross_entropy":
        t = t * (1 - smoothing) + smoothing / 2
        return np.logaddexp(0, y) - y * t, special.expit(y) - t, -y * (1 - smoothing)
    if kind == "categorical_cross_entropy":
        return -special.xlogy(t, y), -t / y, -np.log(y)
    if kind == "hinge":
        margin = 1 - (2 * t - 1) * y
        return np.maximum(margin, 0), (margin > 0) * (1 - 2 * t), (margin > 0) * -2 * y
    if kind == "huber":
        slope = np.clip(gap, -delta, delta)
        return special.huber(delta, gap), slope, -slope
    if kind == "log":
        yes, no = y + epsilon, 1 - y + epsilon
        return -t * np.log(yes) - (1 - t) * np.log(no), (1 - t) / no - t / yes, np.log(no / yes)
    assert kind == "kl_divergence"
    return special.xlogy(t, t) - t * y, -t, np.log(t) + 1 - y


def loss(
    predictions,
    labels,
    weights=None,
    *,
    kind,
    reduction="mean",
    channel_axis=-1,
    label_smoothing=0.0,
    ignore_index=None,
    epsilon=1e-7,
    delta=1.0,
):
    """The loss, and a function from its cotangent to the gradients."""
    y, t, axis = predictions, labels, channel_axis
    w = np.ones(()) if weights is None else weights
    per_position = kind in ("softmax_cross_entropy", "cosine_distance")
    per_class = kind == "softmax_cross_entropy" and w.ndim == y.ndim

    def spread(array):
        return np.expand_dims(array, axis) if per_position else array

    terms_shape = y.sum(axis).shape if per_position else y.shape
    used = np.ones(terms_shape, bool)
    if kind == "softmax_cross_entropy":
        if t.shape != y.shape:
            used = t != ignore_index
            t = np.moveaxis(t[..., None] == np.arange(y.shape[axis]), -1, axis)
        t = t * (1 - label_smoothing) + label_smoothing / y.shape[axis]
        log_p = special.log_softmax(y, axis)
        parts, by_t = -t * log_p, -log_p * (1 - label_smoothing)
    elif kind == "cosine_distance":
        parts, by_y, by_t = 1 / y.shape[axis] - y * t, -t, -y
    else:
        parts, by_y, by_t = _elementwise(kind, y, t, label_smoothing, epsilon, delta)

    applied = np.broadcast_to(w, y.shape) if per_class else spread(np.broadcast_to(w, terms_shape))
    applied = applied * spread(used)
    terms = (applied * parts).sum(axis) if per_position else applied * parts
    weighted = (applied != 0).any(axis) if per_position else applied != 0
    counts = {"mean": used.sum(), "sum_by_nonzero_weights": weighted.sum()}
    divisor = max(counts.get(reduction, 1), 1)

    def gradients(cotangent):
        g = spread(np.broadcast_to(cotangent / divisor, terms_shape))
        if kind == "softmax_cross_entropy":
            dy = g * (np.exp(log_p) * (applied * t).sum(axis, keepdims=True) - applied * t)
        else:
            dy = g * applied * by_y
        dw = g * spread(used) * parts
        return dict(
            predictions=dy,
            labels=sum_to(g * applied * by_t, labels.shape if labels.ndim == 0 else y.shape),
            weights=sum_to(dw.sum(axis) if per_position and not per_class else dw, w.shape),
        )

    return terms if reduction == "none" else terms.sum() / divisor, gradients


def cross_entropy(
    logits,
    labels,
    weights=None,
    class_weights=None,
    *,
    channel_axis=-1,
    reduction="mean",
    label_smoothing=0.0,
    ignore_index=None,
    z_loss=0.0,
    soft_cap=None,
):
    """The loss, the log-sum-exps, and a function from their cotangents to the gradients."""
    y, slope = np.moveaxis(logits, channel_axis, -1), 1.0
    classes, used = y.shape[-1], np.ones(y.shape[:-1], bool)
    if soft_cap:
        y, slope = soft_cap * np.tanh(y / soft_cap), np.cosh(y / soft_cap) ** -2.0
    if labels.shape == logits.shape:
        t = np.moveaxis(labels, channel_axis, -1)
    else:
        t, used = labels[..., None] == np.arange(classes), labels != ignore_index
    t = t * (1 - label_smoothing) + label_smoothing / classes
    by_class = np.ones(classes) if class_weights is None else class_weights
    w = np.asarray(used * (1.0 if weights is None else weights))
    logsumexp, log_p = special.logsumexp(y, -1), special.log_softmax(y, -1)
    terms = -(by_class * t * log_p).sum(-1) + z_loss * logsumexp**2
    nonzero = np.count_nonzero(w) * np.any(by_class)
    divisor = max({"mean": np.sum(used), "sum_by_nonzero_weights": nonzero}.get(reduction, 1), 1)

    def gradients(cotangent, of_logsumexp=0.0):
        g = np.asarray(cotangent / divisor * w)[..., None]
        by_softmax = g * ((by_class * t).sum(-1) + 2 * z_loss * logsumexp)[..., None]
        by_softmax = by_softmax + np.asarray(of_logsumexp)[..., None]
        dy = (by_softmax * np.exp(log_p) - g * by_class * t) * slope
        return dict(
            logits=np.moveaxis(dy, -1, channel_axis),
            labels=np.moveaxis(-g * by_class * log_p * (1 - label_smoothing), -1, channel_axis),
            weights=sum_to(cotangent / divisor * used * terms, np.shape(weights)),
            class_weights=sum_to(-g * t * log_p, (classes,)),
        )

    return w * terms if reduction == "none" else (w * terms).sum() / divisor, logsumexp, gradients


def linear_cross_entropy(hidden, kernel, labels, bias=0.0, **options):
    value, logsumexp, by_logits = cross_entropy(hidden @ kernel + bias, labels, **options)

    def gradients(*cotangents):
        found = by_logits(*cotangents)
        rows = tuple(range(hidden.ndim - 1))
        return found | dict(
            hidden=found["logits"] @ kernel.T,
            kernel=np.tensordot(hidden, found["logits"], (rows, rows)),
            bias=found["logits"].sum(rows),
        )

    return value, logsumexp, gradients


def arithmetic(
    name,
    primary,
    secondary,
    *,
    primary_scale=1.0,
    secondary_scale=1.0,
    bias=0.0,
    minimum=-np.inf,
    maximum=np.inf,
):
    """The result, the result before the clamp, and a function from a cotangent to the gradients."""
    a, b = np.broadcast_arrays(primary_scale * primary, secondary_scale * secondary)
    z, by_a, by_b = {
        "add": lambda: (a + b, 1, 1),
        "subtract": lambda: (a - b, 1, -1),
        "multiply": lambda: (a * b, b, a),
        "divide": lambda: (a / b, 1 / b, -a / b**2),
    }[name]()
    z = z + bias

    def gradients(cotangent):
        g = cotangent * ((z > minimum) & (z < maximum))
        return dict(
            primary=sum_to(g * by_a * primary_scale, primary.shape),
            secondary=sum_to(g * by_b * secondary_scale, secondary.shape),
        )

    return np.clip(z, minimum, maximum), z, gradients


def _same_padding(size, reach, stride):
    total = max(0, (-(-size // stride) - 1) * stride + reach - size)
    return total // 2, total - total // 2


def depthwise_conv(x, weights, bias=None, strides=1, padding="SAME", dilation=1, channel_axis=-1):
    """Returns y, and a function from dy to the gradients."""
    x = np.moveaxis(x, channel_axis, -1)
    sizes, window = np.array(x.shape[1:-1]), np.array(weights.shape[:-2])
    strides, dilation = (np.broadcast_to(n, sizes.shape) for n in (strides, dilation))
    reach = (window - 1) * dilation + 1
    if isinstance(padding, str):
        same = [*map(_same_padding, sizes, reach, strides)]
        padding = np.multiply(same, padding == "SAME")
    before, after = np.transpose(padding)
    counts = np.maximum(0, (sizes + before + after - reach) // strides + 1)

    def links(tap):
        """The indices of the outputs for which the tap is inside x, and of those inputs."""
        axes = zip(counts, strides, tap * dilation - before, sizes, strict=True)
        inputs = [(np.arange(n) * stride + shift, size) for n, stride, shift, size in axes]
        outputs = [np.flatnonzero((i >= 0) & (i < size)) for i, size in inputs]
        inputs = [i[o] for (i, _), o in zip(inputs, outputs, strict=True)]
        return (slice(None), *np.ix_(*outputs)), (slice(None), *np.ix_(*inputs))

    y = np.zeros((len(x), *counts, x.shape[-1])) + (0 if bias is None else bias)
    for tap in np.ndindex(*window):
        outputs, inputs = links(tap)
        y[outputs] += weights[tap][0] * x[inputs]

    def gradients(dy):
        dy, dx, dweights = np.moveaxis(dy, channel_axis, -1), np.zeros(x.shape), 0 * weights
        pixels = tuple(range(x.ndim - 1))
        for tap in np.ndindex(*window):
            outputs, inputs = links(tap)
            dx[inputs] += weights[tap][0] * dy[outputs]
            dweights[tap] = (x[inputs] * dy[outputs]).sum(pixels)
        return dict(x=np.moveaxis(dx, -1, channel_axis), weights=dweights, bias=dy.sum(pixels))

    return np.moveaxis(y, -1, channel_axis), gradients


def _separable(x, matrices, channel_axis):
    """Applies a matrix to each spatial axis. Returns y, and a function from dy to the gradients."""

    def applied(array, matrices):
        array = np.moveaxis(array, channel_axis, -1)
        for axis, matrix in enumerate(matrices, 1):
            lines = np.moveaxis(array, axis, -1)
            result = np.zeros((*lines.shape[:-1], len(matrix)))
            # A matmul would let a NaN through a weight of zero.
            for i, row in enumerate(matrix):
                result[..., i] = (lines[..., row != 0] * row[row != 0]).sum(-1)
            array = np.moveaxis(result, -1, axis)
        return np.moveaxis(array, -1, channel_axis)

    return applied(x, matrices), lambda dy: dict(x=applied(dy, [m.T for m in matrices]))


def _pixels(x, channel_axis):
    return np.moveaxis(x, channel_axis, -1).shape[1:-1]


def _pool_taps(sizes, window_shape, strides, padding):
    """For each axis, the position in x of each output's taps. Some lie in the padding."""
    window, strides = (np.broadcast_to(n, len(sizes)) for n in (window_shape, strides or 1))
    if isinstance(padding, str):
        padding = np.multiply([*map(_same_padding, sizes, window, strides)], padding == "SAME")
    return [
        np.arange(-before, size + after - taps + 1, stride)[:, None] + np.arange(taps)
        for size, taps, stride, (before, after) in zip(sizes, window, strides, padding, strict=True)
    ]


def avg_pool(
    x, window_shape, strides=None, padding="VALID", count_include_pad=True, channel_axis=-1
):
    sizes = _pixels(x, channel_axis)
    matrices, counts = [], []
    for size, taps in zip(sizes, _pool_taps(sizes, window_shape, strides, padding), strict=True):
        inside = (taps[..., None] == np.arange(size)).sum(1)
        counts.append(np.full(len(taps), taps.shape[1]) if count_include_pad else inside.sum(1))
        matrices.append(inside / np.maximum(counts[-1], 1)[:, None])
    y, gradients = _separable(x, matrices, channel_axis)
    is_empty = np.prod(np.meshgrid(*counts, indexing="ij"), 0) == 0
    return np.where(np.expand_dims(is_empty, (0, channel_axis)), np.nan, y), gradients


def max_pool(x, window_shape, strides=None, padding="VALID", channel_axis=-1):
    """As in XLA's SelectAndScatter, each tap takes over unless the one chosen is at least it."""
    sizes, x = _pixels(x, channel_axis), np.moveaxis(x, channel_axis, -1)
    taps = _pool_taps(sizes, window_shape, strides, padding)
    # Along each axis, one more pixel stands for all of the padding.
    taps = [np.where((t >= 0) & (t < n), t, n) for t, n in zip(taps, sizes, strict=True)]
    padded = np.pad(x, [(0, 0), *[(0, 1)] * len(sizes), (0, 0)], constant_values=-np.inf)
    numbers = np.arange(padded.size).reshape(padded.shape)
    y = winners = None
    for tap in np.ndindex(*(t.shape[1] for t in taps)):
        new = numbers[:, *np.ix_(*(t[:, i] for t, i in zip(taps, tap, strict=True)))]
        y = padded.take(new) if y is None else np.maximum(y, padded.take(new))
        stays = False if winners is None else padded.take(winners) >= padded.take(new)
        winners = np.where(stays, new if winners is None else winners, new)

    def gradients(dy):
        dx = np.zeros(padded.size)
        np.add.at(dx, winners, np.moveaxis(dy, channel_axis, -1))
        dx = dx.reshape(padded.shape)[tuple(map(slice, x.shape))]
        return dict(x=np.moveaxis(dx, -1, channel_axis))

    return np.moveaxis(y, -1, channel_axis), gradients


def upsample(x, factors, method="nearest", align_corners=False, channel_axis=-1):
    def matrix(size, factor):
        if method == "nearest":
            return np.eye(size).repeat(factor, 0)
        outputs = np.arange(size * factor)
        positions = (outputs + 0.5) / factor - 0.5
        if align_corners:
            positions = outputs * (size - 1) / max(1, len(outputs) - 1)
        return np.maximum(0, 1 - abs(positions.clip(0, size - 1)[:, None] - np.arange(size)))

    sizes = _pixels(x, channel_axis)
    return _separable(x, [*map(matrix, sizes, np.broadcast_to(factors, len(sizes)))], channel_axis)


def pad(x, padding, mode="reflect", channel_axis=-1):
    sizes = _pixels(x, channel_axis)
    axes = zip(sizes, np.broadcast_to(padding, (len(sizes), 2)), strict=True)
    matrices = [np.eye(size)[np.pad(np.arange(size), pair, mode)] for size, pair in axes]
    return _separable(x, matrices, channel_axis)
