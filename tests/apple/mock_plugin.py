"""A mock of jax-mps and its kernel call, which uses the CPU as its device.

It sees only what the plugin would: the call's name, its JSON, and the types of its arrays.
"""

import contextlib
import dataclasses
import functools
import json
import math
import re
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxmps
from jaxmps._backends import choice, mps
from jaxmps._jax import workarounds
from jaxmps._msl.installed import COMPAT, SOURCE_OF_KERNEL
from jaxmps._msl.translate import Language, translate
from jaxmps._runtime.native import extension
from jaxmps._selftest.apple_checks import install_plugin_checks

KERNEL_CALL = "mps.metal_kernel_jit"
_KEYS = {"name", "source", "header", "input_names", "output_names", "grid", "threadgroup"}
_BODY = re.compile(
    r"threadgroup uint4 memory\[(\d+)\];\n"
    r"if \(threadgroups_per_grid\.z > 1\) return;\n"
    r"jaxmps::(\w+)\((.*)\);"
)
_MARGIN, _JUNK = 64, 0xFF


@dataclasses.dataclass
class Plugin:
    has_call: bool = True
    fails: str = "(?!)"  # a pattern for the names of the calls and kernels that raise an error
    miscomputes: str = "(?!)"  # and for those whose results are off by a thousandth
    # Whether built-in kernels are compiled from the call's text, with every input unaligned.
    # Otherwise that text is recognised, and the simulator's build of it runs.
    compiles: bool = False
    ran: set = dataclasses.field(default_factory=set)
    _texts: dict = dataclasses.field(default_factory=dict)

    def call(self, target, config, results, operands):
        options = json.loads(config)
        name = options.get("name", target)
        if re.search(self.fails, name):
            return jax.pure_callback(_fail, results, *operands)
        if target != KERNEL_CALL:
            self.ran.add(target)
            found = _own_norm(target, options["eps"], *operands)
        elif self.has_call:
            self._check_limits(options, results, operands)
            found = self._launch(options, results, operands)
        else:
            raise ValueError(f"the plugin has no target {target}")
        assert [(x.shape, x.dtype) for x in found] == [(r.shape, r.dtype) for r in results]
        factor = 1.001 if re.search(self.miscomputes, name) else None
        return [x * factor if factor and x.dtype == "float32" else x for x in found]

    def _check_limits(self, options, results, operands):
        """Enforces the limits of the plugin's pull request 212, and of MLX's `metal_kernel`."""
        assert options.keys() == _KEYS
        inputs, outputs = options["input_names"], options["output_names"]
        assert (len(inputs), len(outputs)) == (len(operands), len(results)) and outputs
        assert all(map(str.isidentifier, [options["name"], *inputs, *outputs]))
        extras = [f"{name}_{part}" for name in inputs for part in ("shape", "strides", "ndim")]
        assert len(inputs + outputs) + sum(word in options["source"] for word in extras) <= 31
        assert len(options["grid"]) == len(options["threadgroup"]) == 3
        assert all(type(n) is int and 0 < n < 2**31 for n in options["grid"])
        assert 0 < math.prod(options["threadgroup"]) <= 1024
        assert all(x.dtype != "float64" for x in (*operands, *results))
        signature = [(x.dtype, x.size < 8, x.ndim == 0) for x in operands]
        text = options["header"], options["source"], signature, [r.dtype for r in results]
        assert self._texts.setdefault(options["name"], text) == text, "one name, two kernels"

    def _launch(self, options, results, operands):
        if not (body := _BODY.fullmatch(options["source"])):
            return _compiled(options, results, operands)
        assert all(x.size >= 8 for x in operands), "an input would be in the constant space"
        assert 16 * int(body[1]) <= 32 << 10, "too much threadgroup memory"
        if options["grid"][2] == 1:
            self.ran.add(body[2])
            if self.compiles:
                return _compiled_unaligned(options, results, operands)
        run = functools.partial(_simulate, options, body, results)
        return jax.pure_callback(run, results, *operands)


def _fail(*operands):
    raise RuntimeError("[metal::Device] Unable to build metal library from source")


def _own_norm(target, epsilon, *operands):
    def norm(x, weight, bias=None):
        assert weight.shape == x.shape[-1:] and (bias is None) == ("rms" in target)
        x = x if bias is None else x - x.mean(-1, keepdims=True)
        y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)
        y *= jnp.broadcast_to(weight, x.shape)
        return y if bias is None else y + jnp.broadcast_to(bias, x.shape)

    if target in ("mps.layer_norm", "mps.rms_norm"):
        return [norm(*operands)]
    assert target in ("mps.layer_norm_bwd", "mps.rms_norm_bwd")
    return jax.vjp(norm, *operands[:-1])[1](operands[-1])


def _compiled(options, results, operands):
    fields = (options[key] for key in ("name", "input_names", "output_names", "source", "header"))
    return jaxmps.metal_kernel(*fields)(
        inputs=operands,
        output_shapes=[result.shape for result in results],
        output_dtypes=[result.dtype for result in results],
        grid=options["grid"],
        threadgroup=options["threadgroup"],
        backend="simulator",
    )


def _compiled_unaligned(options, results, operands):
    """Misaligns each input by one element, as a slice would. The last input is a constant."""
    *names, last = options["input_names"]
    slices = "".join(f"const auto {name} = {name}_parent + 1;\n" for name in names)
    parents = [*(f"{name}_parent" for name in names), last]
    operands = [*(jnp.pad(x, (1, 0)) for x in operands[:-1]), operands[-1]]
    changes = dict(input_names=parents, source=slices + options["source"])
    return _compiled(options | changes, results, operands)


@functools.cache
def _known_header(kernel):
    return translate(SOURCE_OF_KERNEL[kernel], Language.MLX, COMPAT)


def _in_junk(size):
    """Returns that many aligned bytes, and the junk-filled margins around them."""
    block = np.full(size + 3 * _MARGIN, _JUNK, np.uint8)
    start = _MARGIN + -block.ctypes.data % _MARGIN
    return block[start : start + size], (block[:start], block[start + size :])


def _simulate(options, body, results, *operands):
    kernel, (threads, *rest), (width, items, depth) = (
        body[2],
        options["threadgroup"],
        options["grid"],
    )
    source, header = SOURCE_OF_KERNEL[kernel], options["header"]
    assert header.endswith(_known_header(kernel)) and rest == [1, 1] and width % threads == 0
    macros = dict(re.findall(r"#define (\w+) (.*)", header.removesuffix(_known_header(kernel))))
    assert f"KERNEL_{kernel}" in macros

    given = dict(
        zip(options["input_names"], (np.asarray(x).tobytes() for x in operands), strict=True)
    )
    sizes = {
        n: r.size * r.dtype.itemsize for n, r in zip(options["output_names"], results, strict=True)
    }
    memory = {name: _in_junk(size) for name, size in sizes.items()}
    for name, data in given.items():
        memory[name] = _in_junk(len(data))
        memory[name][0][:] = np.frombuffer(data, np.uint8)

    if depth == 1:
        parameters, slots, addresses = source.kernels[kernel].parameters, [], []
        for parameter, argument in zip(parameters, body[3].split(", "), strict=True):
            name = argument.rpartition(")")[2]
            if parameter.attribute != "buffer":
                assert name == ("memory" if parameter.slot == 0 else parameter.attribute)
                continue
            slots.append("p" if parameter.is_params else "-")
            addresses.append(0 if name == "nullptr" else memory[name][0].ctypes.data)
            if parameter.is_params:
                params = given[name][: int(macros["PARAMS_BYTES"])]
        fixed = macros["FIXED_OPTIONS"]
        words = np.int64(re.findall(r"-?\d+", fixed)).astype(np.uint32)
        assert fixed == "0" or params.startswith(words.tobytes())
        variant = ";".join(f"{name}={macros[name]}" for name in ("REAL", "PACK_SIZE", "LAYOUT"))
        plan = ["plan 1 launch", source.id, kernel, variant, fixed, "1 1 0 0", params.hex()]
        text = " ".join([*plan, str(len(slots)), *slots])
        extension.simulate_dispatch(
            text, 0, addresses, width // threads, items, threads, 16 * int(body[1])
        )

    assert all((margin == _JUNK).all() for _, margins in memory.values() for margin in margins)
    assert all(memory[name][0].tobytes() == data for name, data in given.items())
    pairs = zip(sizes, results, strict=True)
    return [memory[name][0].view(result.dtype).reshape(result.shape) for name, result in pairs]


def _forget_choices():
    jax.clear_caches()
    mps._refusal.cache_clear()
    install_plugin_checks()
    choice._warned.clear()


def python_package(has_call=True):
    """Mocks only the plugin's Python package, which is enough to lower a program for it."""
    names = ["jax_plugins", "jax_plugins.mps", "jax_plugins.mps.ops"]
    modules = {name: types.ModuleType(name) for name in names}
    if has_call:
        modules[names[-1]].metal_kernel_jit = None
    return _with_modules(modules)


@contextlib.contextmanager
def _with_modules(modules):
    """`mock.patch.dict` would also drop every module that was imported meanwhile."""
    before = {name: sys.modules.get(name) for name in modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name, module in before.items():
            sys.modules.pop(name)
            sys.modules.update({name: module} if module else {})


@contextlib.contextmanager
def installed(**behaviour):
    plugin, real_call, real_dot = Plugin(**behaviour), jax.ffi.ffi_call, jax.lax.dot_general

    def ffi_call(target, results, **how):
        if not target.startswith("mps."):
            return real_call(target, results, **how)
        # The plugin would ignore anything else, such as aliases or a dictionary of options.
        assert how.keys() == {"custom_call_api_version", "legacy_backend_config"}
        config = how["legacy_backend_config"]

        def call(*operands):
            with jax.named_scope(target):
                return plugin.call(target, config, list(results), operands)

        return call

    def dot_general(left, right, axes, precision=None, preferred_element_type=None, **options):
        """The plugin multiplies floats in their own type, and then converts the result."""
        result = real_dot(left, right, axes, precision, **options)
        return result.astype(preferred_element_type or result.dtype)

    _forget_choices()
    with (
        mock.patch.object(jax.lax, "dot_general", dot_general),
        python_package(plugin.has_call),
        mock.patch.object(mps.Mps, "platform", "cpu"),
        # XLA runs the mock's programs, and needs the barriers that MLX does not.
        mock.patch.object(workarounds, "MPS", types.SimpleNamespace(platform="mps")),
        mock.patch.object(jax.ffi, "ffi_call", ffi_call),
        mock.patch.object(jax.stages.Compiled, "memory_analysis", lambda self: None),
    ):
        yield plugin
    _forget_choices()
