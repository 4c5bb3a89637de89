"""Nodes, graphs and the arithmetic kernels of jaxmps.mps."""

import pathlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_close, normal, run, wide
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmps import mps

SHAPE = (3, 2, 5, 4)
MSE, SOFTMAX = "mean_squared_error", "softmax_cross_entropy"
STRIDES = {"stride_in_pixels_y": 1, "stride_in_pixels_x": 2, "stride_in_feature_channels": 3}
NODES = dict(
    add=(mps.AdditionNode, mps.AdditionGradientNode),
    subtract=(mps.SubtractionNode, mps.SubtractionGradientNode),
    multiply=(mps.MultiplicationNode, mps.MultiplicationGradientNode),
    divide=(mps.DivisionNode, mps.DivisionGradientNode),
)

pytestmark = [pytest.mark.usefixtures("native_backend"), pytest.mark.usefixtures("all_kernels")]


@pytest.mark.parametrize("name", NODES)
@settings(max_examples=3)
@given(modes=st.lists(st.sampled_from(["walk", "one", "first"]), min_size=6, max_size=6))
def test_arithmetic_nodes(name, modes):
    """Along each axis an operand is walked, or has stride 0 and one entry, or several."""
    rng, modes = np.random.default_rng(0), iter(modes)
    strides, operands, reads = {}, [], []
    for side in "primary", "secondary":
        shape, read = list(SHAPE), [slice(None)] * 4
        for stride, axis in STRIDES.items():
            if (mode := next(modes)) != "walk":
                strides[f"{side}_{stride}"], read[axis] = 0, slice(1)
                shape[axis] = 1 if mode == "one" else shape[axis]
        operands.append(rng.uniform(0.5, 2, shape).astype(np.float32))
        reads.append(tuple(read))
    numbers = dict(primary_scale=1.5, secondary_scale=0.5, bias=0.25)
    used = [x[read] for x, read in zip(wide(operands), reads, strict=True)]
    low, high = np.quantile(oracle.arithmetic(name, *used, **numbers)[0], [0.23, 0.77])
    z, _, gradients = oracle.arithmetic(name, *used, **numbers, minimum=low, maximum=high)
    full = np.broadcast_shapes(z.shape, operands[0].shape)
    dz = normal(rng, full)

    left, right, incoming = mps.ImageNode(), mps.ImageNode(), mps.ImageNode()
    node = NODES[name][0](left, right, minimum_value=low, maximum_value=high, **numbers, **strides)
    found, *by_operand = mps.Graph([node, *node.gradient_filters([incoming])])(*operands, dz)
    assert_close(found, np.broadcast_to(z, full))
    expected = gradients(oracle.sum_to(wide(dz), z.shape)).values()
    for actual, operand, read, part in zip(by_operand, operands, reads, expected, strict=True):
        whole = np.zeros(operand.shape)
        whole[read] = part
        assert_close(actual, whole)


@pytest.mark.parametrize("name", NODES)
def test_arithmetic_nodes_have_apples_members(name):
    make, gradient_class = NODES[name]
    a, b, gradient = mps.ImageNode(), mps.ImageNode(), mps.ImageNode()
    node = make([a, b], bias=2)
    assert node.sources == make(left=a, right=b).sources == (a, b)
    assert (node.primary_scale, node.bias, node.secondary_stride_in_pixels_x) == (1, 2, 1)
    assert node.maximum_value == -node.minimum_value == np.finfo(np.float32).max
    assert isinstance(node, mps.BinaryArithmeticNode) and node.gradient_class is gradient_class
    nodes = [*node.gradient_filters(gradient), node.gradient_filter(gradient)]
    assert [type(n) for n in nodes] == [gradient_class] * 3
    assert [n.is_secondary_source_filter for n in nodes] == [False, True, False]
    assert jax.tree.leaves(node) == [] and jax.jit(lambda node: node)(node) is node


def dense(weights, images):
    return jnp.matmul(images, weights[None, None], precision="highest")


PER_CHANNEL = dict(secondary_stride_in_pixels_x=0, secondary_stride_in_pixels_y=0)


class Forked:
    """Batch norm forks into a gated, group-normalised branch and a skip; two losses are added."""

    def __init__(self, rng, optimizer=None, style="device", statistics="always"):
        self.x, self.t = normal(rng, SHAPE, mean=1), rng.random(SHAPE).astype(np.float32)
        self.gate, self.weights = normal(rng, (3, 1, 1, 4)), normal(rng, (4, 4))
        self.inputs = self.x, self.gate, self.t
        self.vectors = v = normal(rng, (4, 4))
        self.sources = (
            mps.BatchNormalizationDataSource(*v[:2], v[2], v[3] ** 2, optimizer=optimizer),
            mps.GroupNormalizationDataSource(*v[2:], 2, label="group", optimizer=optimizer),
            mps.FunctionDataSource(self.weights, label="overridden", optimizer=optimizer),
        )
        x, gate, t = self.input_nodes = [mps.ImageNode(name) for name in ("x", "gate", "t")]
        fork = mps.BatchNormalizationNode(
            x, self.sources[0], calculate_statistics=statistics, training_style=style
        )
        gated = mps.MultiplicationNode(fork, gate, bias=0.5, **PER_CHANNEL)
        group = mps.GroupNormalizationNode(gated, self.sources[1], training_style=style)
        mixed = mps.FunctionNode(group, dense, self.sources[2], label="dense", training_style=style)
        self.joined = mps.SubtractionNode(mixed, fork, secondary_scale=2)
        self.losses = (
            mps.ForwardLossNode(self.joined, t, SOFTMAX, "sum"),
            mps.ForwardLossNode(gated, t, MSE, "mean"),
        )
        self.total = mps.AdditionNode(self.losses)
        self.trainable = fork, group, mixed
        self.training = mps.InitialGradientNode(self.total).training_graph()

    def expected(self):
        """Each image's loss, then the gradients of x, gate, both norms and the weights."""
        x, gate, t, v, weights = wide((*self.inputs, self.vectors, self.weights))
        fork = oracle.Norm(x, *v[:2], epsilon=0)
        gated = fork.y * gate + 0.5
        group = oracle.Norm(gated, *v[2:], groups=2, epsilon=0)
        terms, pullback = oracle.loss(
            group.y @ weights - 2 * fork.y, t, kind=SOFTMAX, reduction="none"
        )
        loss = terms.sum((1, 2)) + ((gated - t) ** 2).mean((1, 2, 3))
        djoined = pullback(1.0)["predictions"]
        of_group = group.gradients(djoined @ weights.T)
        dgated = of_group["x"] + 2 * (gated - t) / t[0].size
        of_fork = fork.gradients(dgated * gate - 2 * djoined)
        return [
            loss.reshape(3, 1, 1, 1),
            of_fork["x"],
            (dgated * fork.y).sum((1, 2), keepdims=True),
            *(of[name] for of in (of_fork, of_group) for name in ("gamma", "beta")),
            np.einsum("nhwi,nhwo->io", group.y, djoined),
        ]


def by_explicit_kernels(net, x, gate, t):
    bn, group = mps.BatchNormalization(net.sources[0]), mps.GroupNormalization(net.sources[1])
    multiply, subtract = mps.Multiply(bias=0.5, **PER_CHANNEL), mps.Subtract(secondary_scale=2)
    state = bn.statistics(x, bn.result_state())
    fork = bn(x, state)
    gated = multiply(fork, gate)
    normalized, states = group(gated)
    mixed, pullback = jax.vjp(dense, net.weights, normalized)
    djoined, labels = mps.Loss(SOFTMAX, "sum")(subtract(mixed, fork), mps.LossLabelsBatch(t))
    second, loss_state = mps.ForwardLoss(MSE, "mean")(gated, t)

    dweights, dnormalized = pullback(subtract.gradient(djoined, mixed, fork))
    dgated, states = group.gradient(dnormalized, gated, states)
    dgated += mps.LossGradient(MSE, "mean")(1.0, gated, t, state=loss_state)
    dfork = multiply.gradient(dgated, fork, gate)
    dfork += subtract.gradient(djoined, mixed, fork, is_secondary_source_filter=True)
    state = bn.statistics_gradient(dfork, x, state)
    dgate = multiply.gradient(dgated, fork, gate, is_secondary_source_filter=True)
    loss = mps.Add()(labels.loss_image, second)
    return loss, bn.gradient(dfork, x, state), dgate, *norm_gradients(state, states), dweights


def norm_gradients(state, states):
    summed = states.gradient_for_gamma.sum(0), states.gradient_for_beta.sum(0)
    return state.gradient_for_gamma, state.gradient_for_beta, *summed


def by_the_training_graph(net, *inputs):
    gradients = map(net.training.gradient_of, net.input_nodes[:2])
    graph = mps.Graph([net.total, *gradients, *(node.result_state for node in net.trainable)])
    *images, state, states, of_dense = graph(*inputs)
    return *images, *norm_gradients(state, states), of_dense.gradient_for_parameters


def by_autodiff(net, x, gate, t):
    loss, pullback = jax.vjp(
        lambda graph, x, gate: graph(x, gate, t), mps.Graph(net.total), x, gate
    )
    dgraph, dx, dgate = pullback(jnp.ones_like(loss))
    bn, group, mixed = (dgraph.kernels[name] for name in ("batch_normalization", "group", "dense"))
    return loss, dx, dgate, bn.gamma, bn.beta, group.gamma, group.beta, mixed.parameters


@pytest.mark.parametrize("method", [by_explicit_kernels, by_the_training_graph, by_autodiff])
def test_three_ways_to_a_gradient_agree_with_the_oracle(native_backend, rng, method):
    net = Forked(rng)
    found = run(lambda *inputs: method(net, *inputs), *net.inputs, backend=native_backend, calls=12)
    for index, (actual, expected) in enumerate(zip(found, net.expected(), strict=True)):
        assert_close(actual, expected, f"result {index}")


def test_a_step_applies_each_update_once(rng):
    net = Forked(rng, mps.sgd(0.5), statistics="automatic")
    graph = mps.Graph(net.total, training=net.training)
    loss, trained = graph.train_step(*net.inputs)
    expected_loss, _, _, *of_vectors, of_weights = net.expected()
    assert_close(loss, expected_loss)
    assert list(graph.kernels) == ["batch_normalization", "group", "dense"]
    assert [k.label for k in graph.kernels.values()] == [None, "group", "dense"]
    for held in trained.kernels, trained.data_sources:
        bn, group, mixed = held["batch_normalization"], held["group"], held["dense"]
        vectors = [bn.gamma, bn.beta, group.gamma, group.beta]
        assert_close(vectors, net.vectors - 0.5 * np.array(of_vectors))
        assert_close(mixed.parameters, net.weights - 0.5 * of_weights)
        assert_close(bn.mean, 0.9 * net.vectors[2] + 0.1 * wide(net.x).mean((0, 1, 2)))

    # Without its gradient node, the batch norm takes the running statistics.
    inferred = oracle.Norm(*wide((net.x, bn.gamma, bn.beta, 0, bn.mean, bn.variance)), epsilon=0)
    assert_close(trained.with_results(net.trainable[0])(net.x), inferred.y)


def leaves(graph):
    return jax.tree.leaves((graph.kernels, graph.data_sources))


def trained_for(steps, graph, inputs):
    for _ in range(steps):
        _, graph = graph.train_step(*inputs)
    return graph


def test_host_and_device_updates_agree_and_survive_a_restart(tmp_path):
    def fresh(style):
        net = Forked(np.random.default_rng(0), mps.adam(0.05), style, "automatic")
        return mps.Graph(net.total, training=net.training), net.inputs

    graph, inputs = fresh("device")
    halfway = trained_for(2, graph, inputs)
    device = trained_for(2, halfway, inputs)
    assert all(
        abs(new - old).max() > 0.01 for new, old in zip(*map(leaves, (device, graph)), strict=True)
    )
    for on_host, on_device in zip(
        leaves(trained_for(4, *fresh("host"))), leaves(device), strict=True
    ):
        assert_close(np.float32(on_host), on_device)

    mps.save(tmp_path / "halfway", halfway.data_sources)
    graph, _ = fresh("device")
    graph = graph.reload_from_data_sources(mps.load(tmp_path / "halfway", like=graph.data_sources))
    for resumed, unbroken in zip(
        leaves(trained_for(2, graph, inputs)), leaves(device), strict=True
    ):
        np.testing.assert_array_equal(resumed, unbroken)


def norm_source(**options):
    return mps.InstanceNormalizationDataSource(np.ones(4), np.zeros(4), **options)


def test_steps_scan_and_can_donate_the_graph(rng):
    norm = mps.InstanceNormalizationNode(mps.ImageNode(), norm_source(optimizer=mps.sgd(0.01)))
    frozen = norm_source(optimizer=mps.sgd(0.01), label="frozen")
    loss = mps.LossNode(
        mps.InstanceNormalizationNode(norm, frozen, training_style="none"), MSE, "sum"
    )
    graph = mps.Graph(loss.result_state, training=loss.training_graph())
    xs, ts = normal(rng, (2, 3, *SHAPE))
    looped = graph
    for x, t in zip(xs, ts, strict=True):
        last, looped = looped.train_step(x, [mps.LossLabels(image) for image in t])

    looped = jax.tree.map(np.array, looped)

    def epoch(graph):
        def step(graph, batch):
            return graph.train_step(batch[0], mps.LossLabelsBatch(batch[1]))[::-1]

        return jax.lax.scan(step, graph, (xs, ts))

    scanned, labels = jax.jit(epoch, donate_argnums=0)(graph)
    assert_close(labels.loss_image[-1], [each.loss_image for each in last])
    for actual, expected in zip(leaves(scanned), leaves(looped), strict=True):
        assert_close(actual, expected)
    assert scanned.kernels["frozen"].beta.tolist() == [0] * 4
    assert scanned.with_results(norm).data_sources.keys() == {"instance_normalization"}


def test_stop_gradient_and_the_node_handler(rng):
    x = mps.ImageNode("x")
    below = mps.InstanceNormalizationNode(x, norm_source(), stop_gradient=True)
    above = mps.InstanceNormalizationNode(below, norm_source(optimizer=mps.sgd(1.0)))
    square = mps.MultiplicationNode(x, x)
    total, calls = mps.AdditionNode(above, square), []
    training = mps.InitialGradientNode(total).training_graph(None, lambda *call: calls.append(call))
    assert [(forward, image) for _, forward, image, _ in calls] == [
        (total, above.result_image),
        (total, square.result_image),
        (square, x),
        (square, x),
        (None, x),
        (above, below.result_image),
    ]
    assert list(training) == [calls[4][0], calls[5][0]]
    assert isinstance(training[0], mps.AdditionNode)
    with pytest.raises(ValueError, match="no gradient reaches"):
        training.gradient_of(below)
    assert not below.training_graph()

    data = normal(rng, SHAPE)
    dx, graph = mps.Graph(training.gradient_of(x), training=training).train_step(data)
    assert_close(dx, 2 * data)
    assert graph.kernels["instance_normalization_1"].beta.tolist() == [-30] * 4
    assert_close(jax.grad(lambda data: mps.Graph(total)(data).sum())(data), 2 * data)
    assert list(graph.with_results(above).kernels) == list(graph.kernels)


def test_two_training_graphs_add_up_and_a_function_takes_several_sources(rng):
    a, indices = mps.ImageNode(), mps.ImageNode()
    source = mps.FunctionDataSource(normal(rng, 4), optimizer=mps.sgd(1.0))
    node = mps.FunctionNode([a, indices], lambda w, a, i: w[i] * a, source)
    ends = [*node.training_graph(), *mps.InitialGradientNode(node).training_graph()]
    data, w = normal(rng, 4), wide(source.parameters)
    _, graph = mps.Graph(node, training=ends, inputs=[indices, a]).train_step(np.arange(4), data)
    assert_close(graph.kernels["function"].parameters, w - (w * data + 1) * data)


def test_batch_norm_that_never_calculates_statistics(rng):
    x, (gamma, beta, mean), variance = normal(rng, SHAPE), normal(rng, (3, 4)), np.full(4, 2.0)
    source = mps.BatchNormalizationDataSource(gamma, beta, mean, variance, optimizer=mps.sgd(1.0))
    image = mps.ImageNode()
    node = mps.BatchNormalizationNode(
        image, source, calculate_statistics="never", activation="relu"
    )
    dx, graph = mps.Graph(node.gradient_filter(node)).train_step(x)
    norm = oracle.Norm(*wide((x, gamma, beta, 0, mean, variance)), epsilon=0, activation="relu")
    gradients, kernel = norm.gradients(norm.y), graph.kernels["batch_normalization"]
    assert_close(dx, gradients["x"])
    assert_close(kernel.gamma, gamma - gradients["gamma"])
    np.testing.assert_array_equal(kernel.mean, mean)


class NumPySource:
    """A mutable class, as a direct port would be. It asks for a reload after every second step."""

    number_of_feature_channels, label = 4, "mine"

    def __init__(self):
        self.gamma, self.beta, self.steps = np.ones(4), np.zeros(4), 0

    def update_gamma_and_beta_on_host(self, states):
        for state in states:
            self.beta -= np.asarray(state.gradient_for_beta)
        self.steps += 1
        return self.steps % 2 == 0, self


def summed(source, **options):
    node = mps.InstanceNormalizationNode(mps.ImageNode("x"), source, **options)
    return mps.Graph(node, training=mps.InitialGradientNode(node).training_graph())


def test_a_host_update_reloads_only_when_it_says_so(rng):
    graph, betas = summed(NumPySource(), training_style="host"), []
    for _ in range(3):
        _, graph = graph.train_step(normal(rng, SHAPE))
        betas.append(graph.kernels["mine"].beta[0])
    assert betas == [0, -60, -60]
    assert graph.reload_from_data_sources().kernels["mine"].beta[0] == -90


class NoPytree(NumPySource):
    update_gamma_and_beta = None


class ForgetsTheSource(NumPySource):
    def update_gamma_and_beta_on_host(self, states):
        return True


def shared_source():
    source = norm_source()
    node = mps.InstanceNormalizationNode(mps.InstanceNormalizationNode(A, source), source)
    return mps.Graph(node, training=node.training_graph())


A, B = mps.ImageNode("a"), mps.ImageNode("b")
X = np.ones(SHAPE, np.float32)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mps.AdditionNode(A, B, primary_stride_in_pixels_x=2), "pixels_x must be 0, .* 1"),
        (lambda: mps.Add(secondary_stride_in_feature_channels=-1), "channels must be 0, .* 1"),
        (lambda: mps.Add(primary_stride_in_pixels_y=0.5), "must be a Python integer"),
        (lambda: mps.Add()(X, X[..., :1]), "set secondary_stride_in_feature_channels=0"),
        (lambda: mps.Add()(X, X[:1]), "equally many images"),
        (lambda: mps.Add().gradient(X[:1], X, X), "must have the result's shape"),
        (lambda: mps.Add(minimum_value=1, maximum_value=0), "must not exceed"),
        (lambda: mps.AdditionNode(A, B, scale=2), "argument 'scale'. It takes .*primary_scale"),
        (lambda: mps.AdditionNode([A, B, A]), "two sources; got 3"),
        (lambda: mps.AdditionNode(A, X), "must be an ImageNode"),
        (lambda: mps.BinaryArithmeticNode(A, B), "base class"),
        (lambda: mps.FilterNode([A]), "base class; use one of .*FunctionNode"),
        (lambda: mps.InstanceNormalizationNode(A, None), "must be a norm's data source"),
        (lambda: mps.BatchNormalizationNode(A, norm_source(), activation="tanh"), "must be None"),
        (lambda: mps.Graph(mps.LossNode(A, MSE, "sum"))(X, X), "LossLabelsBatch.*got ndarray"),
        (lambda: mps.Graph(A).reload_from_data_sources(norm_source()), "keys .*got Instance"),
        (lambda: mps.Graph(mps.AdditionNode(A, B))(a=X, c=X), r"'c' must .* are \['a', 'b'\]"),
        (lambda: mps.Graph(mps.AdditionNode(A, mps.ImageNode("a")))(a=X), "exactly one input"),
        (lambda: mps.Graph(mps.AdditionNode(A, B))(X, a=X), "by position and by name"),
        (lambda: mps.LossNode(A, MSE, "sum").gradient_filter(B), "already a gradient"),
        (lambda: mps.AdditionGradientNode(mps.DivisionNode(A, B), A), "its gradient_class"),
        (lambda: summed(norm_source(), training_style="gpu"), "one of 'device', 'host', 'none'"),
        (lambda: summed(NumPySource()), "needs the method update_gamma_and_beta\\."),
        (lambda: summed(NoPytree()), "must be a pytree"),
        (lambda: summed(ForgetsTheSource(), training_style="host").train_step(X), "the pair"),
        (lambda: jax.jit(summed(NumPySource(), training_style="host").train_step)(X), "outside"),
        (shared_source, "shares its data source"),
        (lambda: summed(norm_source())(X[..., :3]), "4 feature channels(?s:.*)in the graph's Inst"),
        (lambda: summed(norm_source()).reload_from_data_sources({}), "must have the keys"),
        (lambda: mps.Graph(mps.AdditionNode(A, B))(X), r"nothing for \[ImageNode\('b'\)\]"),
        (lambda: mps.Graph(mps.AdditionNode(A, B))(X, X, X), "got 3 arguments"),
        (lambda: mps.Graph(mps.AdditionNode(A, B), inputs=[A]), "must also hold"),
        (lambda: mps.Graph(mps.AdditionNode(A, B)).train_step(X, X), "needs gradient nodes"),
        (lambda: mps.Graph(mps.FunctionNode(A, lambda x: (x, x)))(X), "one float array; got tuple"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=f"jaxmps.mps.*{message}"):
        call()


@pytest.mark.parametrize("label, name", [(None, "labels"), ("truth", "truth")])
def test_inputs_can_be_passed_by_name(rng, label, name):
    a, b, t = normal(rng, (3, *SHAPE))
    difference = mps.SubtractionNode(A, mps.ImageNode("self"))
    assert_close(mps.Graph(difference)(self=b, a=a), a - b)

    loss = mps.LossNode(difference, MSE, "sum", label=label)
    training = loss.training_graph()
    graph = mps.Graph(training.gradient_of(A), training=training)
    named = {name: mps.LossLabelsBatch(t), "self": b}
    assert_close(graph.train_step(a, **named)[0], 2 * (a - b - t))
    assert_close(jax.jit(mps.Graph.train_step)(graph, a=a, **named)[0], 2 * (a - b - t))


def test_the_example_learns_the_digits(tmp_path):
    example = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/mps_graph.py"))
    arguments = ["--epochs", "5", "--width", "8", "--save", str(tmp_path / "digits")]
    assert example["main"](arguments) >= 0.95
    graph, _ = example["build"](np.random.default_rng(1), 8, "device")
    assert len(mps.load(tmp_path / "digits", like=graph.data_sources)) == 5
