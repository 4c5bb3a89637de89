"""The mock notices mistakes seeded in the real host code.

One build holds them all, each behind SEEDED, which is true for the one that a test selects.
"""

import ctypes
from typing import NamedTuple

import jax
import numpy as np
import pytest
from harness import plans_in

import jaxmps
from apple.mock_metal import MockMetal, install
from apple.tools import HERE, ROOT, RUNTIME, run
from jaxmps._runtime.native import extension

SOURCES = ["core/plan.cc", *(f"metal/metal_{part}.cc" for part in ("gpu", "memory", "launch"))]
SIZE = 1024


class Mistake(NamedTuple):
    old: str
    new: str  # {} stands for the old text
    complaint: str
    mac: tuple = ()  # how the mock is set up
    items: int = 1


def left_out(statement, complaint, **options):
    return Mistake(statement, "if (!SEEDED) {}", complaint, **options)


def changed(old, new, complaint, **options):
    return Mistake(old, f"(SEEDED ? {new} : {{}})", complaint, **options)


COPYING = (("wraps", False),)
MISTAKES = {
    "fast math": left_out("api.set_fast_math(", "fast math is on"),
    "default language": left_out("api.set_language(", "not pinned"),
    "local include": changed(
        'program_text("metal", launch)', r'std::string("#include \"pack.h\"")', "file not found"
    ),
    "warning taken for an error": changed("!library", "error != nullptr", "cannot compile"),
    "4 KiB pages": changed("gpu_.api.page_size()", "4096", "whole pages"),
    "overlapping wraps": changed("next.begin >= merged.back().end", "true", "the same page"),
    "offset forgotten": changed("binding.offset", "0", "wrong answer"),
    "no copy in": left_out("std::memcpy(gpu_.api.contents(", "wrong answer", mac=COPYING),
    "no copy out": left_out("memory.read_back();", "wrong answer", mac=COPYING),
    "unused slot unbound": Mistake(
        "api.set_buffer(", "if (!SEEDED || launch.slots[i] != kUnusedSlot) {}", "is not bound"
    ),
    "no threadgroup length": left_out("api.set_threadgroup_memory(", "has no length"),
    "odd threadgroup length": Mistake(
        "encoder, dynamic_memory(launch, pipeline)", "{} + (SEEDED ? 4 : 0)", "multiple of 16"
    ),
    "empty grid": changed("call.items == 0", "false", "an empty grid", items=0),
    "thread limit ignored": changed(
        "pipeline.max_threads", "1024", "too many threads", mac=(("max_threads", 1),)
    ),
    "no pool": Mistake(
        "const objc::AutoreleasePool pool(api.runtime);",
        "std::optional<objc::AutoreleasePool> pool; if (!SEEDED) pool.emplace(api.runtime);",
        "no pool in place",
    ),
    "no endEncoding": left_out("api.end_encoding(", "encoder still open"),
    "no commit": left_out("api.commit(", "want of a commit"),
    "no wait": left_out("api.wait(", "GPU still uses its memory"),
    "status ignored": changed(
        "api.status(commands)", "kCompleted", "wrong answer", mac=(("gpu_error", "Hang"),)
    ),
    "over-release": Mistake(
        "memory.read_back();", "{} if (SEEDED) api.runtime.release(commands);", "too often"
    ),
    "leak": Mistake(
        "owned_.push_back(std::move(buffer));",
        "{} if (SEEDED) (void)owned_.back().release();",
        "leaks Buffer",
    ),
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    text = "".join((RUNTIME / name).read_text() for name in SOURCES)
    for number, mistake in enumerate(MISTAKES.values()):
        assert text.count(mistake.old) == 1, mistake.old
        new = mistake.new.replace("{}", mistake.old).replace("SEEDED", f"(seeded == {number})")
        text = text.replace(mistake.old, new)
    library = tmp_path_factory.mktemp("host") / "host.so"
    text = f'#include <optional>\nint seeded;\n{text}#include "{HERE}/host_driver.cc"\n'
    flags = ["-std=c++17", "-shared", "-fPIC", "-I", RUNTIME, "-I", ROOT / "native" / "compat"]
    run("clang++-19", *flags, "-x", "c++", "-", "-o", library, input=text)
    host = ctypes.CDLL(str(library))
    host.run_plan.restype = ctypes.c_char_p
    return host


@pytest.fixture(scope="module")
def plan():
    install(MockMetal())
    x = jax.ShapeDtypeStruct((SIZE,), np.float32)
    lowered = jax.jit(lambda a, b: jaxmps.add(a, b, backend="metal")).lower(x, x)
    plan = plans_in(lowered.as_text())[0]
    install(None)
    return plan


def complaints(host, plan, seeded, mistake):
    """Adds two arrays that share a 16 KiB page with their sum. None starts on a page boundary."""
    memory = np.zeros(1 << 15, np.float32)
    start = (-memory.ctypes.data % 16384 + 4096 + 64) // 4
    a, b, total = arrays = memory[start : start + 3 * SIZE].reshape(3, SIZE)
    arrays[:2] = np.random.default_rng(0).normal(size=(2, SIZE))
    expected = (a + b) * mistake.items

    mac = install(MockMetal())
    vars(mac).update(mistake.mac)
    ctypes.c_int.in_dll(host, "seeded").value = seeded
    host.use_mock(mac.library.encode())
    text = extension.program_texts("metal", plan)[0]
    pointers = (ctypes.c_void_p * 3)(*(array.ctypes.data for array in arrays))
    failure = host.run_plan(plan.encode(), text.encode(), pointers, ctypes.c_uint64(mistake.items))
    host.use_mock(mac.library.encode())
    install(None)
    found = [*mac.violations, *(f"leaks {kind}" for kind in mac.live_objects())]
    if not failure and not np.array_equal(total, expected):
        found.append("wrong answer")
    return found, failure.decode()


@pytest.mark.parametrize(("number", "name"), list(enumerate(MISTAKES)), ids=list(MISTAKES))
def test_seeded_mistake(host, plan, number, name):
    mistake = MISTAKES[name]
    found, failure = complaints(host, plan, -1, mistake)
    assert found == [] and mistake.complaint not in failure
    found, failure = complaints(host, plan, number, mistake)
    assert mistake.complaint in "\n".join([*found, failure])
