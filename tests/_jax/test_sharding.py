"""Several devices and processes: the oracle's values and gradients, with no activation moved."""

import contextlib
import functools
import math
import socket

import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, custom_calls_in, normal, on, wide
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives_in, make_mesh
from processes import outputs_of, start_python
from subjects import BATCH, DISTINCT, SUBJECTS, assert_trees_close, slope
from transformer import check_training, losses_on_one_device

import jaxmps

pytestmark = pytest.mark.slow

NORM = SUBJECTS["batch_norm"]


@pytest.fixture(autouse=True)
def _on_cpu():
    with on("cpu"):
        yield


def specs_of(tree, axes="data"):
    return jax.tree.map(lambda a: P(axes) if np.shape(a)[:1] == (BATCH,) else P(), tree)


def place(tree, mesh, specs=None):
    shardings = jax.tree.map(
        lambda spec: NamedSharding(mesh, spec), specs_of(tree) if specs is None else specs
    )
    return jax.device_put(tree, shardings)


def assert_nothing_large_moves(text, backend="cpu", kernel=None):
    """The only traffic is sums and maxima of a few numbers per channel, and a layer's kernel."""
    assert backend == "reference" or custom_calls_in(text)
    for collective in collectives_in(text):
        assert collective.kind == "all-reduce"
        for shape in collective.shapes:
            is_kernel = kernel is not None and math.prod(shape) <= kernel.size
            is_table_of_moments = shape[-2:] == (4, 8) and math.prod(shape[:-2]) <= 4
            assert math.prod(shape) <= 8 or is_kernel or is_table_of_moments, collective


def learned_kernel(arrays):
    """A head's or, with its bias, a convolution's."""
    if "bias" in arrays and "weights" in arrays:
        return np.append(np.zeros(arrays["weights"].shape), np.zeros(arrays["bias"].shape))
    return arrays.get("kernel")


def run_sharded(function, *arguments, backend="cpu", kernel=None):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert_nothing_large_moves(compiled.as_text(), backend, kernel)
    return compiled(*arguments)


def case(name):
    subject, rng = SUBJECTS[name], np.random.default_rng(0)
    arrays = subject.arrays(rng)
    return subject, arrays, subject.cotangent(rng, arrays)


def with_fixed(subject, **options):
    """`value_and_gradients`, with the masks and indices as an argument that can be sharded."""
    return lambda arrays, fixed, cotangent: subject.value_and_gradients(
        arrays, cotangent, **fixed, **options
    )


def check_under_jit(name, mesh, axes="data", backend="cpu"):
    subject, arrays, cotangent = case(name)
    arguments = (arrays, subject.fixed, cotangent)
    arguments = place(arguments, mesh, specs_of(arguments, axes))
    function = with_fixed(subject, backend=backend)
    actual = run_sharded(function, *arguments, backend=backend, kernel=learned_kernel(arrays))
    subject.check(actual, arrays, cotangent)
    for result, like in zip(
        *map(jax.tree.leaves, (actual, (arguments[2], arguments[0]))), strict=True
    ):
        assert result.sharding.is_equivalent_to(like.sharding, like.ndim)


@pytest.mark.parametrize("name", SUBJECTS)
def test_auto_mesh(name):
    check_under_jit(name, make_mesh())


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("is_set", [False, True], ids=["mesh of the arrays", "set_mesh"])
def test_explicit_mesh(name, is_set):
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        check_under_jit(name, mesh)


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "class_indices", "divide"])
@pytest.mark.parametrize("is_set", [False, True], ids=["mesh of the arrays", "set_mesh"])
def test_explicit_mesh_eagerly(name, is_set):
    mesh = make_mesh(AxisType.Explicit)
    subject, arrays, cotangent = case(name)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        # The masks and indices stay NumPy arrays, on no mesh.
        actual = subject.value_and_gradients(*place((arrays, cotangent), mesh))
    subject.check(actual, arrays, cotangent)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "class_indices", "divide"])
@pytest.mark.parametrize(
    ("kind", "axes"), [(AxisType.Auto, "data"), (AxisType.Explicit, ("data", "model"))], ids=str
)
def test_two_mesh_axes(name, kind, axes):
    check_under_jit(name, make_mesh(kind, data=2, model=2), axes)


@pytest.mark.parametrize("name", ["batch_norm", "class_indices"])
def test_the_reference_shards_too(name):
    check_under_jit(name, make_mesh(AxisType.Explicit), backend="reference")


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "class_indices", "divide", "head"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_vmap_over_a_sharded_axis(rng, name, kind):
    """An ensemble with a member on each device, whose first argument they share."""
    subject, arrays, cotangent = case(name)
    first = next(iter(arrays))
    members = [subject.arrays(rng) | {first: arrays[first]} for _ in range(4)]
    stacked = {k: np.stack([m[k] for m in members]) for k in arrays if k != first}
    mesh = make_mesh(kind)

    def member(own, shared, cotangent):
        return subject.value_and_gradients({first: shared, **own}, cotangent)

    arguments = place(stacked, mesh, P("data")), *place((arrays[first], cotangent), mesh, P())
    actual = run_sharded(jax.vmap(member, (0, None, None)), *arguments)
    for index, own in enumerate(members):
        subject.check(jax.tree.map(lambda a, i=index: np.asarray(a)[i], actual), own, cotangent)


def mapped(name, mesh, axes="data", **options):
    """The subject under shard_map: each device takes its part of the batch."""
    subject = SUBJECTS[name]

    def local(arrays):
        if name == "batch_norm":
            return subject(arrays, axis_name=axes)
        if name in ("class_indices", "head"):
            counted = lax.psum((arrays["labels"] != -1).sum(), axes)
            return lax.psum(subject(arrays, reduction="sum"), axes) / counted
        value = subject(arrays)
        return value if value.ndim else lax.pmean(value, axes)

    def function(arrays):
        arrays = arrays | subject.fixed
        out = specs_of(jax.eval_shape(subject, arrays), axes)
        return jax.shard_map(
            local, mesh=mesh, in_specs=(specs_of(arrays, axes),), out_specs=out, **options
        )(arrays)

    return function


def check_mapped(name, mesh, axes="data", **options):
    subject, arrays, cotangent = case(name)

    def both(arrays, cotangent):
        value, pullback = jax.vjp(mapped(name, mesh, axes, **options), arrays)
        return value, pullback(cotangent)[0]

    arguments = place((arrays, cotangent), mesh, specs_of((arrays, cotangent), axes))
    subject.check(run_sharded(both, *arguments, kernel=learned_kernel(arrays)), arrays, cotangent)


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradients_of_replicated_parameters(name, check_vma):
    check_mapped(name, make_mesh(), check_vma=check_vma)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_with_a_tuple_of_names(check_vma):
    check_mapped("batch_norm", make_mesh(data=2, model=2), ("data", "model"), check_vma=check_vma)


@pytest.mark.parametrize("name", ["batch_norm", "class_indices"])
def test_shard_map_over_one_of_two_axes(name):
    check_mapped(name, make_mesh(data=2, model=2), axis_names={"data"})


@pytest.mark.parametrize(
    "name", ["batch_norm", "instance_norm", "dense_labels", "divide", "add_layer_norm", "head"]
)
def test_second_derivatives_under_shard_map(x64, rng, name):
    subject, arrays, cotangent = case(name)
    arrays, direction = wide((arrays, subject.arrays(rng)))
    gradient = jax.grad(lambda arrays: (mapped(name, make_mesh())(arrays) * cotangent).sum())
    actual = jax.jit(lambda a, d: jax.jvp(gradient, (a,), (d,))[1])(arrays, direction)
    expected = slope(lambda a: subject.gradients(a, cotangent), arrays, direction, 1e-7)
    assert_trees_close(actual, expected, "float32")  # the digits of a finite difference


def moments_and_gradients(function, arrays, cotangents):
    (y, moments), pullback = jax.vjp(function, arrays)
    no_count = np.zeros(moments.count.shape, jax.dtypes.float0)
    return y, moments, pullback((cotangents[0], jaxmps.Moments(*cotangents[1:], no_count)))[0]


@pytest.mark.parametrize("mapping", ["vmap", "shard_map", "shard_map without check_vma"])
@pytest.mark.parametrize("varying", ["gamma", "residual", "x"])
def test_axis_name_beside_an_axis_that_only_some_arguments_span(rng, mapping, varying):
    """Two models, which share the other arguments."""
    shared = NORM.arrays(rng)
    models = [shared | {varying: NORM.arrays(rng)[varying]} for _ in range(2)]
    arrays = shared | {varying: np.stack([model[varying] for model in models])}
    cotangents = [normal(rng, (2, *shape)) for shape in [shared["x"].shape, (8,), (8,)]]
    by_model = {name: 0 if name == varying else None for name in shared}
    by_example = {name: 0 if array.ndim > 1 else None for name, array in shared.items()}

    def local(arrays):
        return jaxmps.batch_norm(**arrays, activation="relu", axis_name="data")

    def on_a_device(arrays):
        return jax.tree.map(lambda a: a[None], local(arrays | {varying: arrays[varying][0]}))

    if mapping == "vmap":
        function = jax.vmap(jax.vmap(local, (by_example,), (0, None), "data"), (by_model,))
    else:
        specs = specs_of(shared)
        function = jax.shard_map(
            on_a_device,
            mesh=make_mesh(data=2, model=2),
            in_specs=(specs | {varying: P("model", *specs[varying])},),
            out_specs=(P("model", "data"), P("model")),
            check_vma=mapping == "shard_map",
        )
    both = jax.jit(functools.partial(moments_and_gradients, function))
    y, moments, gradients = jax.device_get(both(arrays, cotangents))

    norms = [oracle.Norm(**wide(model), activation="relu") for model in models]
    found = [norm.gradients(*own) for norm, *own in zip(norms, *cotangents, strict=True)]
    expected = {k: (np.stack if k == varying else sum)([f[k] for f in found]) for k in shared}
    assert_close(y, [norm.y for norm in norms])
    assert_close(moments.variance, [norm.variance[:, 0] for norm in norms])
    assert (moments.count == BATCH * 5).all()
    assert_trees_close(gradients, expected)


def test_without_an_axis_name_each_shard_has_its_own_statistics():
    _, arrays, cotangent = case("batch_norm")
    local = jax.shard_map(
        lambda x: jaxmps.batch_norm(x)[0], mesh=make_mesh(), in_specs=P("data"), out_specs=P("data")
    )
    actual = run_sharded(jax.grad(lambda x: (local(x) * cotangent).sum()), arrays["x"])
    shards = zip(np.split(wide(arrays["x"]), 4), np.split(cotangent, 4), strict=True)
    assert_close(actual, np.concatenate([oracle.Norm(x).gradients(g)["x"] for x, g in shards]))


def test_grad_inside_vmap_with_an_axis_name():
    """As pmap-style code does: each example's loss, then the parameters' gradients summed."""
    _, arrays, cotangent = case("batch_norm")
    axes = {k: 0 if a.ndim > 1 else None for k, a in arrays.items()}
    each = jax.vmap(with_fixed(NORM, axis_name="batch"), (axes, 0, 0), axis_name="batch")
    y, gradients = jax.device_get(jax.jit(each)(arrays, NORM.fixed, cotangent))
    gradients = {k: g.sum(0) if axes[k] is None else g for k, g in gradients.items()}
    NORM.check((y, gradients), arrays, cotangent)


def test_two_processes():
    # JAX's CPU collectives listen on the address of the host's name.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("this host's name is not a loopback address")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = """
        import sys
        import jax

        jax.config.update("jax_num_cpu_devices", 4)
        jax.distributed.initialize(
            sys.argv[1],
            num_processes=2,
            process_id=int(sys.argv[2]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=sys.argv[1],
        )
        from _jax import test_sharding

        test_sharding.check_in_this_process(float(sys.argv[3]))
    """
    environment = dict(JAX_PLATFORMS="cpu", JAXMPS_BACKEND="cpu", no_proxy="127.0.0.1")
    last_loss = losses_on_one_device()[-1]
    workers = [start_python(code, address, rank, last_loss, **environment) for rank in range(2)]
    assert all("checked 4 of 8 shards" in output for output in outputs_of(*workers))


def check_in_this_process(last_loss):
    # The first axis spans the processes.
    for mesh in [
        make_mesh(AxisType.Explicit, vocabulary=2, data=2, sequence=2),
        make_mesh(AxisType.Auto, sequence=2, vocabulary=2, data=2),
    ]:
        assert_close(check_training(mesh)[0][-1], last_loss)
    mesh = make_mesh(data=4, model=2)
    for name in ["batch_norm", "group_norm", "divide"]:
        subject, arrays, cotangent = case(name)
        arguments = place((arrays, subject.fixed, cotangent), mesh)
        actual = run_sharded(with_fixed(subject), *arguments, kernel=learned_kernel(arrays))
        expected = subject.value(arrays), subject.gradients(arrays, cotangent)
        for found, whole in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            for shard in found.addressable_shards:
                assert_close(shard.data, np.asarray(whole)[shard.index], name)
    print(f"checked {len(found.addressable_shards)} of {mesh.size} shards")
