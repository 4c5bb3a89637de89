"""Times the workloads of a suite, and gives one row of results for each."""

import functools
import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

import jaxmps
from jaxmps._ops.catalog import CATALOG

from .blocks import Activated, BranchNorm
from .processes import Timer, in_batches, in_turns
from .results import WITH_UPDATE, Row
from .steps import Model, Step, update_runner, what_runs
from .suites import SUITES
from .sweep import sweep
from .timing import Runner, copy_rate, jax_runner, median_milliseconds, on_gpu, seconds
from .workloads import DEPTHWISE, Workload, forward_and_backward

SUITE_NAMES = (
    "first-call",
    *SUITES,
    "catalog",
    "passes",
    "sweep",
    "steps",
    "transformers",
    "head",
    "compile",
)
_WITH_TORCH = (
    "layers",
    "row-norms",
    "depthwise",
    "depthwise-shapes",
    "activations",
    "resizing",
    "resizing-shapes",
)
# A CPU's steps vary by 15% from run to run. The medians of this many rounds tell 5% apart.
_CPU_STEP_ROUNDS = 21
# With more than this, autotuning may run out of a GPU's memory, and then picks slow algorithms.
_MODELS_AT_ONCE = {"steps": 4, "transformers": 3}
# Autotuning takes a GPU minutes, so only these models are compiled afresh there.
_COMPILED_ON_GPU = ("ResNet50", "BERT", "DiT")


class Request(NamedTuple):
    with_torch: bool
    only: str  # must be part of a row's label
    seed: int  # for the sweep's random shapes


def _workload_timer(with_torch: bool, workload: Workload) -> Timer:
    has_x64 = workload.dtype == "float64"
    with jax.enable_x64(has_x64):
        make_arrays, types = jax.jit(workload.arrays).lower(), jax.eval_shape(workload.arrays)
        functions = {"jaxmps": workload.with_jaxmps, "XLA": workload.with_xla}
        if isinstance(workload, Activated | BranchNorm):
            functions["accelerate"] = jaxmps.accelerate(workload.with_xla)
        lowered = {name: forward_and_backward(f).lower(*types) for name, f in functions.items()}
        compile_program = functools.cache(lambda name: lowered[name].compile())
        # The timer compiles XLA's convolution, since other processes would disturb its autotuning.
        for name in ("jaxmps",) if workload.operation == DEPTHWISE else lowered:
            compile_program(name)
        ran = what_runs(lowered["jaxmps"])
        new_arrays = make_arrays.compile()
    if with_torch:
        from .torch_peer import torch_runner
    compiled = {"torch.compile": torch_runner(workload, True)} if with_torch and on_gpu() else {}

    def timer() -> Row:
        with jax.enable_x64(has_x64):
            arrays = new_arrays()
            runners = {name: jax_runner(compile_program(name), *arrays) for name in lowered}
            eager = {"PyTorch": torch_runner(workload, False)} if with_torch else {}
            return {"ran": ran, **median_milliseconds(runners | eager | compiled)}

    return timer


def _workload_rows(workloads: list[Workload], with_torch: bool) -> list[Row]:
    has_traffic = all(workload.traffic_bytes for workload in workloads)

    def row(workload: Workload, times: Row) -> Row:
        copy = {"copy": 1e3 * workload.traffic_bytes / copy_rate()} if has_traffic else {}
        return {"workload": workload.label, **times, **copy}

    times = in_turns(functools.partial(_workload_timer, with_torch), workloads)
    return list(map(row, workloads, times))


def _catalog_timer(name: str) -> Timer:
    """Times an entry's kernels against its own reference, which XLA compiles."""
    (entry,) = (entry for entry in CATALOG if entry.name == name)
    sizes = dict(b=128 if on_gpu() else 16, l=128, w=64, c=64, d=4096, v=4096)
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in entry.shapes(sizes).values()]

    def call(*arrays: jax.Array, backend: str) -> jax.Array:
        return entry(
            backend, **dict(zip(entry.arrays, arrays, strict=True)), **entry.indices(sizes)
        )

    backends = {"jaxmps": "cuda" if on_gpu() else "cpu", "XLA": "reference"}
    functions = {peer: functools.partial(call, backend=name) for peer, name in backends.items()}
    arguments = types, (), jax.eval_shape(functions["XLA"], *types)
    lowered = {peer: forward_and_backward(f).lower(*arguments) for peer, f in functions.items()}
    programs = {peer: program.compile() for peer, program in lowered.items()}

    def timer() -> Row:
        key = jax.random.key(0)
        arrays = jax.tree.map(lambda x: jax.random.uniform(key, x.shape, x.dtype, 0.1), arguments)
        runners = {peer: jax_runner(program, *arrays) for peer, program in programs.items()}
        label = Workload(name, types[0].shape).label
        return {
            "workload": label,
            "ran": what_runs(lowered["jaxmps"]),
            **median_milliseconds(runners),
        }

    return timer


def _compared(label: str, steps: dict[str, Step], **peers: Runner) -> Row:
    """Measures the time and the temporary memory of each step."""
    runners = {name: jax_runner(step.compiled, *step.args) for name, step in steps.items()}
    memory = {
        f"{name} MiB": step.compiled.memory_analysis().temp_size_in_bytes >> 20
        for name, step in steps.items()
    }
    ran = what_runs(steps["jaxmps"].lowered)
    options = {} if on_gpu() else dict(rounds=_CPU_STEP_ROUNDS)
    times = median_milliseconds(runners | peers, **options)
    return {"workload": label, "ran": ran, **times, **memory}


def _models(suite: str, only: str) -> list[Model]:
    from .diffusion_transformer import diffusion_transformer
    from .models import image_models
    from .transformers import language_models

    images = image_models(on_gpu()) if suite != "transformers" else []
    transformers = [*language_models(on_gpu()), diffusion_transformer(on_gpu())]
    models = images + transformers * (suite != "steps")
    return [model for model in models if only in model.label]


def _step_timer(with_torch: bool, model: Model) -> Timer:
    in_torch = None
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(model.steps, with_updates=True)
        if with_torch and model.in_torch:
            from .torch_models import torch_step
            from .torch_peer import runner_of

            in_torch = torch_step(*model.in_torch)
            in_torch()  # so that it compiles meanwhile
    steps = compiling.result()
    updates = {name: steps.pop(name) for name in [*steps] if name.endswith(WITH_UPDATE)}

    def timer() -> Row:
        peers = {name: update_runner(update) for name, update in updates.items()}
        if in_torch:
            peers["torch.compile" if on_gpu() else "PyTorch"] = runner_of(in_torch)
        return _compared(model.label, steps, **peers)

    return timer


def _compile_timer(task: tuple[Model, bool]) -> Timer:
    """Times the compilation, plus the time by which the first run exceeds the second."""
    model, is_accelerated = task
    objective = jax.block_until_ready(model.objective(False))
    start = time.perf_counter()
    step = (objective.accelerated() if is_accelerated else objective).step()
    compiling, runner = time.perf_counter() - start, jax_runner(step.compiled, *step.args)
    name = "jaxmps" if is_accelerated else "XLA"
    ran = {"ran": what_runs(step.lowered)} if is_accelerated else {}
    return lambda: {**ran, name: 1e3 * (compiling + seconds(runner, 1) - seconds(runner, 1))}


def _compile_rows(models: list[Model]) -> list[Row]:
    """Each step gets a new process, because XLA caches its autotuning and jaxmps its kernels."""
    if on_gpu():
        models = [model for model in models if model.label.startswith(_COMPILED_ON_GPU)]
    tasks = [(model, is_accelerated) for model in models for is_accelerated in (True, False)]
    times = iter(in_batches(_compile_timer, tasks, 6 if on_gpu() else 1, fresh=True))
    return [{"workload": model.label, **next(times), **next(times)} for model in models]


def _head_timer(size: tuple[tuple[int, int, int], str]) -> Timer:
    from .transformers import head_step

    shape, dtype = size
    steps = {name: head_step(*shape, dtype, name == "jaxmps") for name in ("jaxmps", "XLA")}
    return functools.partial(_compared, Workload("head", shape, dtype).label, steps)


def _first_call_row(operation: str) -> Row:
    """Times tracing, compiling and one run, for a first layer and then for one of another size."""
    row: Row = {"workload": operation}
    for name, shape in {"first layer": (8, 32, 32, 64), "next layer": (8, 16, 16, 32)}.items():
        workload = Workload(operation, shape, "float16")
        arrays = jax.block_until_ready(jax.jit(workload.arrays)())
        function = forward_and_backward(workload.with_jaxmps)
        start = time.perf_counter()
        jax.block_until_ready(function(*arrays))
        row[name] = 1e3 * (time.perf_counter() - start)
        row["ran"] = what_runs(function.lower(*arrays))
    return row


def _first_call_timer(operation: str) -> Timer:
    return functools.partial(_first_call_row, operation)


def _pass_rows(only: str) -> list[Row]:
    """These are counts and not times, so they are the same on every machine."""
    if not importlib.util.find_spec("mlx"):
        print("This suite needs mlx.")
        return []
    from .passes import pass_row, workloads

    chosen = [workload for workload in workloads() if only in workload.label]
    return [pass_row(workload, gradient) for gradient in (True, False) for workload in chosen]


def rows_of(suite: str, request: Request) -> list[Row]:
    with_torch = request.with_torch and importlib.util.find_spec("torch") is not None
    if suite == "passes":
        return _pass_rows(request.only)
    if suite in ("steps", "transformers"):
        prepare = functools.partial(_step_timer, with_torch)
        return in_batches(prepare, _models(suite, request.only), _MODELS_AT_ONCE[suite])
    if suite == "catalog":
        return in_turns(_catalog_timer, [e.name for e in CATALOG if request.only in e.name])
    if suite == "compile":
        return _compile_rows(_models(suite, request.only))
    if suite == "head":
        from .transformers import head_sizes

        return in_turns(_head_timer, head_sizes(on_gpu()))
    if suite == "first-call":
        operations = ("batch norm", "instance norm", "group norm", "cross entropy", "huber")
        return in_turns(_first_call_timer, operations, fresh=True)
    workloads = sweep(on_gpu(), request.seed) if suite == "sweep" else SUITES[suite](on_gpu())
    return _workload_rows(
        [workload for workload in workloads if request.only in workload.label],
        with_torch and suite in _WITH_TORCH,
    )
