"""Compares the tables in metal_api.h with pyobjc's metadata and metal-cpp."""

import re

import pytest

from apple.interfaces import MetalCpp, PyObjC
from apple.tools import HERE, RUNTIME, run

# pyobjc lists another protocol's `status`, which is signed. metal-cpp has the command buffer's.
MERGED_BY_PYOBJC = {"status"}
NEWER_THAN_METAL_CPP = {"MTLLanguageVersion4_1"}


def table_of(header, folder):
    (folder / "metal").mkdir(exist_ok=True)
    (folder / "metal/metal_api.h").write_text(header)
    sources = ["-I", folder, "-I", RUNTIME, HERE / "print_api.cc"]
    run("clang++-19", "-std=c++17", *sources, "-o", folder / "print_api")
    return [line.split() for line in run(folder / "print_api").splitlines()]


@pytest.fixture(scope="module")
def sources():
    return PyObjC(), MetalCpp()


def problem_with(row, pyobjc, metal_cpp):
    receiver, name, *marked = row
    codes = [code.removesuffix("+") for code in marked]
    if receiver == "constant":
        values = {int(pyobjc.constants.get(name, -1)), metal_cpp.constant(name)}
        values -= {None} if name in NEWER_THAN_METAL_CPP else set()
        return values != {int(codes[0])} and f"the values are {values}"
    if receiver == "function":
        return pyobjc.functions.get(name) != "".join(codes) and "pyobjc differs"
    if metal_cpp.methods.get((receiver, name)) != codes:
        return f"metal-cpp has {metal_cpp.methods.get((receiver, name))}"
    known = {} if name in MERGED_BY_PYOBJC else pyobjc.codes(receiver, name)
    if any(codes[position] != code for position, code in known.items()):
        return f"pyobjc has {known}"
    # This is Cocoa's ownership rule. alloc is left out because init consumes its result.
    is_ours = re.match(r"(new|copy|mutableCopy|init|retain)(?![a-z])", name)
    return bool(is_ours) != marked[0].endswith("+") and "the name says otherwise of ownership"


def problems_with(table, sources):
    return {row[1]: problem for row in table if (problem := problem_with(row, *sources))}


def test_the_tables(tmp_path, sources):
    table = table_of((RUNTIME / "metal/metal_api.h").read_text(), tmp_path)
    assert problems_with(table, sources) == {}
    # The comparison with pyobjc must not be empty: it knows all of every protocol's methods.
    for receiver, name, *codes in table:
        if receiver.startswith("MTL") and receiver != "MTLCompileOptions":
            assert len(sources[0].codes(receiver, name)) == len(codes), name


def test_no_message_is_sent_past_the_table():
    for path in RUNTIME.rglob("*.*"):
        if path.name not in ("objc.h", "metal_api.h"):
            assert not re.search(r"objc_msgSend|\.send\b|\.selector\(|Method<", path.read_text())


# Each entry is the old text, the new text, and the row that must be reported.
MISTAKES = [
    ('"waitUntilCompleted"', '"waitUntilComplete"', "waitUntilComplete"),
    ('"setBytes:length:atIndex:"', '"setBytes:length:atIndex"', "setBytes:length:atIndex"),
    ('MTLCommandBuffer, "commit"', 'MTLCommandQueue, "commit"', "commit"),
    ("void(Id, UInt, UInt)", "void(Id, int, UInt)", "setBuffer:offset:atIndex:"),
    ("Owned(Id, Id, Id*)", "Owned(Id, Id*)", "newLibraryWithSource:options:error:"),
    ('"status", UInt()', '"status", long()', "status"),
    ('"newCommandQueue", Owned()', '"newCommandQueue", Id()', "newCommandQueue"),
    ('"commandBuffer", Id()', '"commandBuffer", Owned()', "commandBuffer"),
    ("3_1, 196609", "3_1, 196608", "MTLLanguageVersion3_1"),
    ("StatusCompleted, 4", "StatusCompleted, 5", "MTLCommandBufferStatusCompleted"),
    ("metal, MTLCopyAllDevices", "metal, MTLCopyDevices", "MTLCopyDevices"),
]


def test_seeded_mistakes(tmp_path, sources):
    header = (RUNTIME / "metal/metal_api.h").read_text()
    for old, new, _ in MISTAKES:
        assert header.count(old) == 1, old
        header = header.replace(old, new)
    reported = problems_with(table_of(header, tmp_path), sources)
    assert reported.keys() == {row for _, _, row in MISTAKES}
