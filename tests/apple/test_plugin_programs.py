"""Checks programs lowered for jax-mps against its released wheel and MLX's own compiler."""

import functools
import json
import re

import jax
import mlx.core as mx
import numpy as np
import oracle
import pytest
from _user_kernels.kernels import CASES as USER_KERNELS
from harness import assert_close, normal, value_and_vjp, wide
from jaxlib.mlir import ir

import jaxmps
from apple.mock_plugin import KERNEL_CALL, python_package
from apple.msl_check import check_msl
from apple.test_plugin_device import HARD_ROWS
from apple.tools import installed
from benchmarks.mlx_program import MlxProgram, array_type, lowered_for_plugin, module_for_plugin
from jaxmps._msl.installed import SOURCE_OF_KERNEL
from jaxmps._selftest.cases import Case, all_cases

# The operations that `python -m jaxmps` does not reach.
MORE_CASES = [
    Case(
        "batch_norm, mask, named axis",
        lambda x, backend: jax.vmap(
            lambda x: jaxmps.batch_norm(
                x, mask=x > 0, axis_name="n", activation="gelu_exact", backend=backend
            )[0],
            axis_name="n",
        )(x),
        [(2, 8, 16)],
    ),
    Case(
        "add_rms_norm, bfloat16",
        lambda x, backend: jaxmps.add_rms_norm(x, x, activation="hard_swish", backend=backend)[0],
        [(8, 16)],
        "bfloat16",
    ),
]
CASES = {case.name: case for case in [*all_cases(1), *MORE_CASES]}


def walk(operation):
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from walk(inner.operation)


@functools.cache
def module_of(name, backend):
    """Lowers forward and backward as the plugin gets them."""
    case = CASES[name]

    def both(*arrays):
        value, pullback = jax.vjp(functools.partial(case.function, backend=backend), *arrays)
        return value, pullback(value)

    with python_package(has_call=backend == "mps"):
        types = (jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes)
        return module_for_plugin(both, *types)


def target_of(operation):
    is_call = operation.name == "stablehlo.custom_call"
    return operation.attributes["call_target_name"].value if is_call else operation.name


@functools.cache
def supported():
    """The names of the plugin's handlers. Its own strings come before those of MLIR's dialects."""
    library = installed("plugin/jax_plugins/mps/lib/libpjrt_plugin_mps.dylib").read_bytes()
    start = library.index(b"stablehlo.exponential\0")
    own = library[start : library.index(b"chlo.polygamma", start)].decode("latin-1").split("\0")
    names = {word for word in own if re.fullmatch(r"(stablehlo|mps)\.\w+", word)}
    return names | {"func.func", "func.call", "func.return"}


def test_the_list_is_the_plugins_own():
    assert {"stablehlo.reduce", "stablehlo.while", "mps.rms_norm_bwd"} < supported()
    assert not {"stablehlo.if", "stablehlo.all_gather", KERNEL_CALL} & supported()


@pytest.mark.parametrize("backend", [None, "mps"])
@pytest.mark.parametrize("name", CASES)
def test_the_plugin_supports_every_operation(name, backend):
    operations = [*walk(module_of(name, backend).operation)]
    assert set(map(target_of, operations)) - supported() == ({KERNEL_CALL} if backend else set())
    for reduction in (op for op in operations if op.name == "stablehlo.reduce"):
        body, _ = (op.name.partition(".")[2] for op in walk(reduction))
        assert body in ("add", "maximum", "minimum", "and", "or")


@pytest.mark.parametrize("norm", [jaxmps.layer_norm, jaxmps.rms_norm])
def test_an_exported_program_has_none_of_the_plugins_calls(norm):
    x = jax.ShapeDtypeStruct((4, 8), "float32")
    assert "@mps." in lowered_for_plugin(norm, x).as_text()
    assert "@mps." not in jax.export.export(jax.jit(norm), platforms=["mps"])(x).mlir_module()


def kernel_calls(module):
    return [op for op in walk(module.operation) if target_of(op) == KERNEL_CALL]


def text_from_mlx(call):
    """The kernel's name and text, which MLX would put after its utils.h."""
    options, found = json.loads(ir.StringAttr(call.attributes["backend_config"]).value), []
    geometry = {key: options.pop(key) for key in ("grid", "threadgroup")}
    shapes, dtypes = zip(*map(array_type, call.results), strict=True)

    def launch(*inputs):
        return mx.fast.metal_kernel(**options)(
            inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, stream=mx.gpu, **geometry
        )

    mx.export_function(found.append, launch, *(mx.zeros(*array_type(x)) for x in call.operands))
    return next(step["arguments"][:2] for step in found if step.get("name") == "CustomKernel")


@functools.cache
def built_in_texts():
    """Returns one text for each kernel and layout."""
    calls = (call for name in CASES for call in kernel_calls(module_of(name, "mps")))
    pattern = r"#define KERNEL_(\w+).*?#define LAYOUT (\w+)"
    by_kind = {re.search(pattern, str(c.attributes["backend_config"])).groups(): c for c in calls}
    return {kind: text_from_mlx(call) for kind, call in by_kind.items()}


@functools.cache
def names_in_utils():
    """Returns the macros and global names of MLX's utils.h and of the files that it includes."""
    root, files, text = installed("macos/mlx/include"), ["mlx/backend/metal/kernels/utils.h"], ""
    for file in files:
        text += (own := (root / file).read_text())
        files += [name for name in re.findall(r'#include "(.*)"', own) if name not in files]
    text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", text)
    declared = r"^(?:struct (\w+)|typedef .* (\w+);|using (\w+) =|\w[\w:<>&* ]* (\w+)(?:\(| =))"
    names = {"".join(groups) for groups in re.findall(declared, text, re.M)}
    return set(re.findall(r"#define (\w+)", text)), names


# The part of utils.h that a signature needs. The checker's library cannot compile the rest.
PRELUDE = """#include <metal_stdlib>
using namespace metal;
typedef half float16_t;
typedef bfloat bfloat16_t;
"""


def test_mlxs_text_for_every_kernel_is_valid():
    texts = built_in_texts()
    unlaunched = {"fill", "norm_tiles", "norm_tiles_backward"}
    assert {kernel for kernel, _ in texts} == SOURCE_OF_KERNEL.keys() - unlaunched
    assert {kind: check_msl(PRELUDE + text, name) for kind, (name, text) in texts.items()} == {
        kind: [] for kind in texts
    }


def test_no_name_collides_with_mlxs():
    macros, declared = names_in_utils()
    assert {"MLX_MTL_PRAGMA_UNROLL", "instantiate_kernel"} < macros
    assert {
        "Limits",
        "elem_to_loc",
        "ceildiv",
        "bfloat16_t",
        "MAX_REDUCE_SPECIALIZED_DIMS",
    } < declared
    for _, text in built_in_texts().values():
        ours = text.rpartition("[[kernel]]")[0]
        words = set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r"#line .*", "", ours)))
        assert words & (macros | declared) == set()


@pytest.mark.parametrize("name", ["elementwise_half", "broadcast_by_strides", "simd_scan"])
def test_mlxs_text_for_a_users_kernel_is_valid(name):
    case = USER_KERNELS[name]
    with python_package():
        lowered = lowered_for_plugin(lambda x: case.launch(x, "mps"), [*case.inputs.values()])
    kernel, text = text_from_mlx(*kernel_calls(module := lowered.compiler_ir()))
    helpers = "template <typename... T> long elem_to_loc(T...);\n"
    assert module and check_msl(PRELUDE + helpers + text, kernel) == []


def on_mlx(function, arrays, cotangent, backend="reference"):
    """The value and gradients, as MLX computes them on the CPU."""
    both = value_and_vjp(functools.partial(function, backend=backend))
    program = MlxProgram(both, arrays, cotangent)
    value, *gradients = map(
        np.asarray, program(*map(mx.array, jax.tree.leaves((arrays, cotangent))))
    )
    return value, dict(zip(sorted(arrays), gradients, strict=True))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            lambda **options: jaxmps.batch_norm(**options, channel_axis=0)[0],
            functools.partial(oracle.Norm, channel_axis=0),
        ),
        (jaxmps.layer_norm, functools.partial(oracle.RowNorm, centred=True)),
        (jaxmps.rms_norm, functools.partial(oracle.RowNorm, centred=False)),
    ],
    ids=["batch", "layer", "rms"],
)
@pytest.mark.parametrize("backend", ["reference", None], ids=["reference", "the plugin's norms"])
def test_hard_norms_under_mlx(function, expected, backend, rng):
    x = np.float32([np.resize(pattern, 512) for pattern in HARD_ROWS])
    dy, right = normal(rng, x.shape), expected(wide(x))
    y, gradients = on_mlx(function, dict(x=x), dy, backend)
    assert_close(y, right.y)
    for found, wanted in zip(gradients["x"][:4], right.gradients(wide(dy))["x"], strict=False):
        assert_close(found, wanted, scale=0)


@pytest.mark.parametrize("groups", [6, 3])
def test_hard_channels_first_norms_under_mlxs_layer_norm(groups, rng):
    x = np.float32([[np.resize(pattern, 512) for pattern in HARD_ROWS]] * 2)
    arrays = dict(x=x, gamma=normal(rng, 6), beta=normal(rng, 6), residual=normal(rng, x.shape))
    options = dict(channel_axis=1, activation="silu")

    def norm(arrays):
        return jaxmps.group_norm(**arrays, num_groups=groups, **options)

    assert "@mps.layer_norm" in lowered_for_plugin(norm, arrays).as_text()
    (y,) = MlxProgram(norm, arrays)(*map(mx.array, jax.tree.leaves(arrays)))
    assert_close(np.asarray(y), oracle.Norm(**wide(arrays), groups=groups, **options).y)


@pytest.mark.parametrize("centred", [True, False])
def test_mlxs_own_norms_mean_what_ours_do(centred, rng):
    arrays = dict(x=normal(rng, (3, 5, 24), mean=2), gamma=normal(rng, 24), beta=normal(rng, 24))
    dy, right = (
        normal(rng, (3, 5, 24)),
        oracle.RowNorm(**wide(arrays), centred=centred, epsilon=0.5),
    )
    function = functools.partial(jaxmps.layer_norm if centred else jaxmps.rms_norm, epsilon=0.5)
    y, gradients = on_mlx(function, arrays, dy, backend=None)
    assert_close(y, right.y)
    for name, gradient in gradients.items():
        assert_close(gradient, right.gradients(wide(dy))[name], name)


def test_mlx_keeps_the_rounding_of_a_total_that_it_fuses(rng):
    x, branch = (normal(rng, (8, 256), "bfloat16") for _ in range(2))

    def norm(x, branch):
        return jaxmps.add_rms_norm(
            x.astype("bfloat16"), branch.astype("bfloat16"), dtype="float32"
        )[0]

    arrays = np.float32([x, branch])
    (y,) = mx.compile(MlxProgram(norm, *arrays).__call__)(*map(mx.array, arrays))
    assert_close(np.asarray(y), oracle.RowNorm(wide(x + branch), centred=False).y)


@pytest.mark.parametrize("dense", [False, True])
def test_hard_cross_entropies_under_mlx(dense):
    logits = np.float32([[20, 0, -np.inf], [1e8, 1e8, -np.inf], [np.nan, 0, 0]])
    labels = np.float32([[1, 0, 0]] * 3) if dense else np.int32([0, 0, 0])
    options = dict(labels=labels, weights=np.float32([1, 1, 0]), reduction="none")
    function = functools.partial(jaxmps.cross_entropy, **options)
    value, gradients = on_mlx(function, dict(logits=logits), np.ones(3, np.float32))
    small = 2.061154e-9
    np.testing.assert_allclose(value, [small, np.log(2), 0], rtol=1e-5)
    wanted = [[-small, small, 0], [-0.5, 0.5, 0], [0, 0, 0]]
    np.testing.assert_allclose(gradients["logits"], wanted, rtol=1e-5)
