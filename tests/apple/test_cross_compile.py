"""The extension and its kernel libraries compile and link for arm64 macOS.

The result is never shipped: it has this machine's Python headers and zig's C++ headers.
"""

import re
import sys

import pytest

from apple.tools import RUNTIME, TOOLS, cross_build, installed, run

TARGET = "aarch64-macos.14.0"
ARM64 = 0x0100000C

# The loader finds these symbols in Python and in the system's C++ library.
SUPPLIED_AT_LOAD = re.compile(
    r"__?Py|___cxa_|___gxx_|___dynamic_cast|__Unwind_|__Z(T[ISTV])?N?K?(St|10__cxxabi)|__Z[nd][wal]"
    r"|__ZTI\w$"
)


def zig():
    return installed("linux/ziglang/zig")


def compiler():
    path = TOOLS / "macos-c++"
    # It never links, even for CMake's probes. Optimising is slow, and left to test_neon.py.
    script = f'#!/bin/sh\nexec "{zig()}" c++ -target {TARGET} "$@" -c -O0 -g0 -fno-sanitize=all\n'
    if not path.exists() or path.read_text() != script:
        path.write_text(script)
        path.chmod(0o755)
    return path


def link_flags():
    """Links as C, because zig would otherwise build a C++ library, and a Mac has its own."""
    return ["cc", "-target", TARGET, "-shared", "-undefined", "dynamic_lookup"]


def problems_of(library):
    sys.path.append(str(installed("linux")))
    from macholib.MachO import MachO
    from macholib.SymbolTable import SymbolTable

    binary = MachO(str(library))
    (image,) = binary.headers
    problems = [] if image.header.cputype == ARM64 else ["not arm64"]
    needed = [name for _, _, name in image.walkRelocatables()]
    problems += [f"needs {name}" for name in needed if name != "/usr/lib/libSystem.B.dylib"]
    table = SymbolTable(binary)
    # The high byte of n_desc numbers the library that has the symbol, and libSystem is the first.
    unresolved = [name.decode() for entry, name in table.undefsyms if entry.n_desc >> 8 & 0xFF != 1]
    problems += [f"lacks {name}" for name in unresolved if not SUPPLIED_AT_LOAD.match(name)]
    return problems, {name.decode() for _, name in table.extdefsyms}


def test_the_whole_project():
    rules = TOOLS / "macos-rules.cmake"
    link = " ".join([f'\\"{zig()}\\"', *link_flags(), "<OBJECTS> <LINK_LIBRARIES> -o <TARGET>"])
    rules.write_text(f'set(CMAKE_CXX_CREATE_SHARED_MODULE "{link}")\n')
    archiver = {"AR": "ar", "RANLIB": "ranlib"}
    for tool in archiver.values():
        (TOOLS / tool).write_text(f'#!/bin/sh\nexec "{zig()}" {tool} "$@"\n')
        (TOOLS / tool).chmod(0o755)
    folder = cross_build(
        "macos-build",
        CMAKE_SYSTEM_NAME="Darwin",
        CMAKE_SYSTEM_PROCESSOR="arm64",
        CMAKE_CXX_COMPILER=compiler(),
        CMAKE_USER_MAKE_RULES_OVERRIDE_CXX=rules,
        CMAKE_INSTALL_NAME_TOOL="true",
        **{f"CMAKE_{name}": TOOLS / tool for name, tool in archiver.items()},
    )
    exports = {
        "_native*.so": "_PyInit__native",
        "neon.so": "_jaxmps_kernel_tables",
        "simulator.so": "_jaxmps_kernel_tables",
    }
    for pattern, symbol in exports.items():
        (library,) = folder.glob(pattern)
        problems, exported = problems_of(library)
        assert problems == [] and symbol in exported, library.name


def check_snippet(folder, text):
    source, compiled, library = (folder / f"snippet.{suffix}" for suffix in ("cc", "o", "so"))
    source.write_text(text)
    try:
        run(compiler(), "-Wall", "-Werror", "-I", RUNTIME, "-c", source, "-o", compiled)
    except RuntimeError as error:
        return str(error)
    run(zig(), *link_flags(), compiled, "-o", library)
    return "\n".join(problems_of(library)[0])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("#include <sys/auxv.h>", "not found"),
        ("#include <sched.h>\nint f() { return sched_getcpu(); }", "undeclared identifier"),
        ('void f() { asm("sfence"); }', "instruction"),
        ('extern "C" int gettid(); int f() { return gettid(); }', "lacks _gettid"),
        ("namespace jaxmps { void g(); void f() { g(); } }", "lacks __ZN6jaxmps1gEv"),
        ("#include <stdint.h>\nvoid f(uint64_t*); void g(unsigned long* p) { f(p); }", "matching"),
    ],
    ids=["Linux header", "Linux function", "x86", "Linux symbol", "no definition", "uint64_t"],
)
def test_seeded_mistake(tmp_path, text, complaint):
    assert complaint in check_snippet(tmp_path, text)


def test_valid_snippet_passes(tmp_path):
    assert check_snippet(tmp_path, "#include <unistd.h>\nint f() { return getpid(); }") == ""
