"""One object of each public kind, and work that shows an unpickled one to be whole."""

import operator

import jax
import numpy as np

import jaxmps
from jaxmps import mps

X, TARGETS, DY = np.random.default_rng(0).normal(size=(3, 4, 2, 3, 8)).astype(np.float32)
GAMMA, BETA, MEAN, VARIANCE = np.linspace(0.5, 2, 32, dtype=np.float32).reshape(4, 8)
ARITHMETIC = ["Add", "Subtract", "Multiply", "Divide"]
OPTIMIZERS = dict(
    sgd=mps.sgd(0.1, momentum_scale=0.5),
    rmsprop=mps.rmsprop(0.1),
    adam=mps.adam(0.1),
    amsgrad=mps.adam(0.1, amsgrad=True),
)


def _graphs(sources):
    image, labels = mps.ImageNode("image"), mps.ImageNode("labels")
    frozen = dict(training_style="none")
    dense = mps.FunctionNode(image, operator.mul, sources["function_source"], **frozen)
    batch = mps.BatchNormalizationNode(dense, sources["batch_source"], activation="silu", **frozen)
    instance = mps.InstanceNormalizationNode(batch, sources["instance_source"], **frozen)
    group = mps.GroupNormalizationNode(instance, sources["group_source"], **frozen)
    added = mps.AdditionNode(group, image, secondary_scale=0.5)
    multiplied = mps.MultiplicationNode(mps.SubtractionNode(added, batch), dense)
    divided = mps.DivisionNode(
        multiplied, image, secondary_scale=2.0, minimum_value=-3, maximum_value=3
    )
    loss = mps.LossNode(divided, "mean_squared_error", "mean", label="loss")
    training = loss.training_graph()
    forward_loss = mps.ForwardLossNode(added, labels, "huber", "sum", delta=0.5)
    initial = mps.InitialGradientNode(forward_loss)
    gradient = initial.training_graph().gradient_of(image)
    return dict(
        image_node=image,
        function_node=dense,
        batch_node=batch,
        instance_node=instance,
        group_node=group,
        addition_node=added,
        addition_gradient_node=added.gradient_filters(image)[0],
        gradient_node=batch.gradient_filter(image),
        loss_node=loss,
        state_node=loss.result_state,
        forward_loss_node=forward_loss,
        training_graph=training,
        graph=mps.Graph([divided, training.gradient_of(image)], training=training),
        gradient_graph=mps.Graph(gradient),
    )


def build():
    sources = dict(
        batch_source=mps.BatchNormalizationDataSource(
            GAMMA, BETA, MEAN, VARIANCE, momentum=0.75, epsilon=1e-3, label="größe"
        ),
        instance_source=mps.InstanceNormalizationDataSource(GAMMA, None, epsilon=1e-2),
        group_source=mps.GroupNormalizationDataSource(GAMMA, BETA, 2),
        function_source=mps.FunctionDataSource(GAMMA.reshape(1, 1, 1, 8)),
    )
    batch = mps.BatchNormalization(sources["batch_source"], activation="silu")
    instance = mps.InstanceNormalization(sources["instance_source"])
    group = mps.GroupNormalization(sources["group_source"])
    forward_loss = mps.ForwardLoss("huber", "mean", delta=0.5)
    data = mps.LossDataDescriptor(TARGETS[0].tobytes(), size=(3, 2, 8))
    source = "uint i = thread_position_in_grid.x; y[i] = TWICE(x[i]);"
    return dict(
        moments=jaxmps.batch_norm(X)[1],
        metal_kernel=jaxmps.metal_kernel("twice", ["x"], ["y"], source, "#define TWICE(v) 2 * v"),
        **sources,
        batch=batch,
        batch_state=batch.statistics(X, batch.result_state()),
        instance=instance,
        instance_state=instance(X)[1],
        group=group,
        group_state=group(X)[1],
        gamma_and_beta=mps.GammaAndBetaState(BETA, GAMMA),
        mean_and_variance=mps.MeanAndVarianceState(VARIANCE, MEAN),
        loss=mps.Loss("mean_squared_error", "mean", weight=0.5),
        forward_loss=forward_loss,
        loss_state=forward_loss(X, TARGETS)[1],
        loss_gradient=mps.LossGradient("huber", "mean", delta=0.5),
        loss_data=data,
        labels=mps.LossLabels(data),
        labels_batch=mps.LossLabelsBatch(TARGETS),
        **{name: getattr(mps, name)(primary_scale=2.0) for name in ARITHMETIC},
        **{
            f"{name}_state": optimizer.update(BETA, optimizer.init(GAMMA), GAMMA)[1]
            for name, optimizer in OPTIMIZERS.items()
        },
        **_graphs(sources),
    )


def attributes(value):
    """Its class's name and its public attributes, as plain data."""
    if isinstance(value, jax.Array | np.ndarray):
        return [str(value.dtype), np.asarray(value).tolist()]
    if isinstance(value, bytes):
        return value.hex()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: attributes(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(attributes, value)]
    # Nodes lead to the whole graph.
    if isinstance(value, mps.FilterNode | mps.ImageNode) or not hasattr(value, "replace"):
        return [type(value).__name__, getattr(value, "label", None)]
    public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return {"class": type(value).__name__, **attributes(public)}


def use(o):
    """Named arrays, computed with the objects."""
    batch = o["batch"].reload_gamma_and_beta(o["gamma_and_beta"])
    batch = batch.reload_mean_and_variance(o["mean_and_variance"])
    state = o["batch"].statistics_gradient(DY, X, o["batch_state"])
    size = dict(output_shapes=[(8,)], grid=(8, 1, 1), threadgroup=(8, 1, 1))
    results = dict(
        moments=jaxmps.batch_norm_inference(X, None, None, *o["moments"][:2]),
        metal_kernel=o["metal_kernel"](inputs=[GAMMA], output_dtypes=["float32"], **size),
        inference=batch(X),
        batch=(o["batch"](X, o["batch_state"]), o["batch"].gradient(DY, X, state)),
        from_source=mps.BatchNormalization(o["batch_source"])(X),
        instance=o["instance"].gradient(DY, X, o["instance_state"])[0],
        group=o["group"].gradient(DY, X, o["group_state"])[0],
        loss=(o["loss"](X[:1], [o["labels"]])[0], o["loss"](X, o["labels_batch"])[1].loss_image),
        from_data=o["loss"](X[:1], [mps.LossLabels(o["loss_data"])])[0],
        forward_loss=o["forward_loss"](X, TARGETS)[0],
        loss_gradient=o["loss_gradient"](1.0, X, TARGETS, state=o["loss_state"]),
        graph=o["graph"].train_step(X, o["labels_batch"])[0],
        gradient_graph=o["gradient_graph"](X, TARGETS),
        **{name: jax.tree.leaves(o[name](X, TARGETS))[0] for name in ARITHMETIC},
        **{
            name: optimizer.update(MEAN, o[f"{name}_state"], GAMMA)[0]
            for name, optimizer in OPTIMIZERS.items()
        },
    )
    leaves = jax.tree.leaves_with_path(results)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}
