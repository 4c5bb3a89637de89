"""Every text that Metal can be given is valid MSL, and the checker notices when one is not."""

import functools
import re
import zipfile

import pytest
from plans import program_text

from apple.msl_check import SHIM, VERSIONS, check_msl, library_names
from apple.tools import installed
from jaxmps._msl.installed import DIRECTORY, SOURCE_OF_KERNEL, SOURCES
from jaxmps._msl.variants import VARIANTS
from jaxmps._runtime.encoding import FIRST_RELEASE

SHIM_TEXT = (SHIM / "metal_stdlib").read_text()
GPU_VARIANTS = [variant for variant in VARIANTS["gpu"] if variant.real == "float"]


text_for = functools.partial(program_text, "metal")


@pytest.mark.parametrize(
    ("kernel", "variant"),
    [
        pytest.param(kernel, variant, id=f"{kernel}-{variant.layout}{variant.pack_size}")
        for kernel, source in SOURCE_OF_KERNEL.items()
        for variant in filter(source.has, GPU_VARIANTS)
    ],
)
def test_kernel(kernel, variant):
    assert check_msl(text_for(kernel, variant), kernel) == []


@pytest.mark.parametrize("version", VERSIONS[1:])
@pytest.mark.parametrize("kernel", SOURCE_OF_KERNEL)
def test_kernel_at_a_later_version(kernel, version):
    assert check_msl(text_for(kernel, GPU_VARIANTS[0]), kernel, version) == []


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_no_name_of_apples_can_clash(source):
    """That holds even if Apple's library comes to declare every function and type of ours."""
    assert not re.search(r"\busing\s+namespace\b", source.text)
    kernel = next(iter(source.kernels))
    include, text = text_for(kernel, GPU_VARIANTS[0]).split("\n", 1)
    ours = set(re.findall(r"\b(?:struct|INLINE \w+|kernel void|enum) (\w+)", source.text))
    ours -= {"alignas", *library_names(VERSIONS[0]), *re.findall(r"\w+", SHIM_TEXT)}
    future = f"namespace metal {{ {' '.join(f'struct {name};' for name in ours)} }}"
    assert len(ours) > 1
    assert check_msl(f"{include}\n{future}\n{text}", kernel) == []


@pytest.mark.parametrize("version", VERSIONS)
def test_the_check_knows_each_of_apples_names(version):
    names = library_names(VERSIONS[-1])
    uses = "".join(f"int {name}(); int call_{name}() {{ return {name}(); }}\n" for name in names)
    text = f"#include <metal_stdlib>\nusing namespace metal;\n{uses}"
    errors = "\n".join(check_msl(text, version=version))
    clashes = re.findall(r"reference to '(\w+)' is ambiguous", errors)
    assert clashes == library_names(version) and len(clashes) >= 170


def test_no_kernel_escapes_the_list():
    texts = [path.read_text() for path in (DIRECTORY / "kernels").rglob("*.*")]
    assert sum(text.count("kernel void") for text in texts) == len(SOURCE_OF_KERNEL)


def test_the_library_functions_that_we_call_are_also_called_by_mlx():
    """We wrote the checker's declarations ourselves, so MLX serves as an independent check."""

    def called_in(text):
        return set(re.findall(r"\b([a-z]\w*)\(", text))

    mlx = installed("macos/mlx/include/mlx/backend/metal/kernels")
    ours = called_in("".join(source.text for source in SOURCES))
    ours &= called_in(SHIM_TEXT)
    assert "rsqrt" in ours
    assert ours <= called_in("".join(path.read_text() for path in mlx.rglob("*.h")))


VALID = """
#include <metal_stdlib>
using namespace metal;
struct Params { uint count; float scale; };
constant float kOffset = 1.0;
template <typename T> inline T twice(thread const T& value) { return value + value; }
inline float first(device const float* data) { return data[0]; }
kernel void sample(constant Params& p [[buffer(0)]], device const float* x [[buffer(1)]],
                   device float* y [[buffer(2)]], threadgroup float* memory [[threadgroup(0)]],
                   uint3 group [[threadgroup_position_in_grid]],
                   uint3 size [[threads_per_threadgroup]],
                   uint index [[thread_index_in_threadgroup]]) {
  threadgroup float best[4];
  const float4 local = float4(1, 2, x[0], p.scale);
  const bfloat narrow = 2, product = narrow * bfloat(x[0]);
  y[0] = exp(product) + fmax(narrow, x[1]) + static_cast<half>(narrow);
  float value = max(first(x), kOffset) + local.w;
  memory[index] = best[index % 4] = simd_sum(twice(value));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  y[group.x * size.x + index] = fast::exp(memory[0]);
}
"""

BODY = "  threadgroup float best[4];"
TOP = "constant float kOffset"

# Each entry is the old text, the new text, and the expected complaint.
MISTAKES = {
    "no address space": ("first(device const", "first(const", "needs an address space"),
    "none on a reference": ("twice(thread const", "twice(const", "needs an address space"),
    "none on a field": ("uint count;", "uint count; struct S { int* q; };", "an address space"),
    "none in a cast": ("first(x)", "*(const float*)x", "a cast needs an address space"),
    "wrong address space": ("first(x)", "first(memory)", "no matching function"),
    "cast between spaces": ("first(x)", "first((device float*)memory)", "address space"),
    "write to constant": (BODY, BODY + "p.scale = 1;", "read-only"),
    "write to input": (BODY, BODY + "x[0] = 1;", "read-only"),
    "mutable global": (TOP, "float kOffset", "constant address space"),
    "constexpr global": (TOP, "constexpr float kOffset", "constant address space"),
    "double": ("float value", "double value", "double"),
    "long long": (BODY, BODY + "long long n = 0;", "does not have"),
    "std": ("= max(", "= std::max(", "undeclared identifier 'std'"),
    "C header": ("<metal_stdlib>", "<stdint.h>", "not found"),
    "local header": ("<metal_stdlib>", '"pack.h"', "not found"),
    "missing function": ("fast::exp", "log1p", "undeclared identifier 'log1p'"),
    "builtin": ("fast::exp", "__builtin_expf", "MSL has no __builtin_expf"),
    "mixed overload": ("kOffset)", "1)", "ambiguous"),
    "64-bit shuffle": ("twice(value)", "ulong(index)", "ambiguous"),
    "as_type of another size": ("local.w", "as_type<half>(index)", "one size"),
    "narrowing": (BODY, BODY + "Params q = {1, index};", "narrowed"),
    "recursion": ("return data[0];", "return first(data + 1);", "recursion through 'first'"),
    "mutual recursion": (TOP, "int a(); int b() { return a(); } int a() { return b(); }\n" + TOP,
                         "recursion"),
    "lambda": (BODY, BODY + "auto f = [] { return 1; };", "lambda"),
    "if constexpr": (BODY, BODY + "if constexpr (true) {}", "before C++17"),
    "if with an initialiser": (BODY, BODY + "if (int n = index; n) {}", "before C++17"),
    "structured binding": (BODY, BODY + "Params q = {}; auto [n, s] = q;", "before C++17"),
    "fold expression": (TOP, "template <int... N> int f() { return (N + ...); }\n" + TOP,
                        "before C++17"),
    "inline variable": (TOP, "inline " + TOP, "before C++17"),
    "nested namespace": (TOP, "namespace a::b {}\n" + TOP, "before C++17"),
    "template auto": (TOP, "template <auto N> struct S {};\n" + TOP, "before C++17"),
    "static_assert alone": (BODY, BODY + "static_assert(true);", "before C++17"),
    "hexadecimal float": ("= 1.0;", "= 0x1p0;", "before C++17"),
    "maybe_unused": (BODY, BODY + "[[maybe_unused]] int n = 0;", "not have [[maybe_unused]]"),
    "nodiscard": ("inline float first", "[[nodiscard]] float first", "not have [[nodiscard]]"),
    "fallthrough": (BODY, BODY + "switch (index) { case 0: [[fallthrough]]; default: break; }",
                    "not have [[fallthrough]]"),
    "goto": (BODY, BODY + "again: if (index > 9) goto again;", "goto"),
    "variable length array": ("best[4]", "best[p.count]", "not a constant"),
    "reserved word": (BODY, BODY + "int vertex = 0;", "poisoned"),
    "type as a name": (BODY, BODY + "float half = 0;", "error"),
    "clash with the library": (TOP, "struct level {}; void f(level);\n" + TOP, "ambiguous"),
    "global is_class": (TOP, "bool is_class(int); bool f() { return is_class(1); }\n" + TOP,
                        "reference to 'is_class' is ambiguous"),
    "bfloat maths": (BODY, BODY + "bfloat b0 = bfloat(x[0]); bfloat b = exp(b0);",
                     "float does not convert to bfloat"),
    "bfloat literal": (BODY, BODY + "bfloat b = 0.5f;", "float does not convert to bfloat"),
    "bfloat from half": (BODY, BODY + "bfloat b = half(1);", "half does not convert to bfloat"),
    "bfloat to half": (BODY, BODY + "half h = bfloat(1);", "bfloat does not convert to half"),
    "bfloat SIMD": (BODY, BODY + "simd_sum(bfloat(1));", "ambiguous"),
    "attribute typo": ("thread_index_in", "thread_idx_in", "unknown attribute"),
    "no attribute": (" [[buffer(2)]]", "", "exactly one attribute"),
    "repeated slot": ("buffer(2)", "buffer(1)", "repeats buffer(1)"),
    "slot 31": ("buffer(2)", "buffer(31)", "slot below 31"),
    "memory as a buffer": ("[[threadgroup(0)]]", "[[buffer(3)]]", "wrong address space"),
    "signed index": ("uint index", "int index", "wrong type"),
    "mixed dimensions": ("uint3 size", "uint2 size", "number of dimensions"),
    "another name": ("void sample", "void other", "no kernel named sample"),
}  # fmt: skip


def test_valid_text_passes():
    assert check_msl(VALID, "sample") == []


@pytest.mark.parametrize("name", MISTAKES)
def test_seeded_mistake(name):
    old, new, complaint = MISTAKES[name]
    assert old in VALID
    assert complaint in "\n".join(check_msl(VALID.replace(old, new, 1), "sample"))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("thread Pack&", "Pack&", "address space"),
        ("using metal::rsqrt;", "", "undeclared identifier 'rsqrt'"),
        ("if (", "if constexpr (true) {} if (", "before C++17"),
        ("#define REAL float", "#define REAL double", "double"),
        ("#define PARAMS_BYTES ", "#define PARAMS_BYTES 4 + ", "parameter layout"),
    ],
)
def test_seeded_mistake_in_a_real_kernel(old, new, complaint):
    text = text_for("norm_apply", GPU_VARIANTS[0])
    assert complaint in "\n".join(check_msl(text.replace(old, new, 1)))


def test_the_clash_in_the_first_release_is_found():
    """Its losses had a global `is_class` under a using-directive."""
    with zipfile.ZipFile(FIRST_RELEASE) as archive:
        (name,) = [n for n in archive.namelist() if n.startswith("metal/channel_loss_forward")]
        old = archive.read(name).decode()
    macros = (
        text_for("loss_rows", GPU_VARIANTS[0]).partition("#pragma")[0].replace("PACK_SIZE", "WIDTH")
    )
    assert "reference to 'is_class' is ambiguous" in "\n".join(check_msl(macros + old))
