"""Foundation's and Metal's objects, with the rules from Apple's documentation.

A method is named after its selector, and its annotations say how its arguments are decoded.
"""

import ctypes
import itertools
import math
import re
import threading
from typing import NamedTuple

import numpy as np

from . import kernels

UTF8 = 4
# Keyed by macOS's major version. macOS 26 reports 16 to a program linked with an older SDK.
NEWEST_LANGUAGE = {14: 0x30001, 15: 0x30002, 16: 0x40000, 26: 0x40000, 27: 0x40001}
STORAGE_MODE_MASK, SHARED = 0xF0, 0
UNTRACKED = 1 << 8  # fit only for a buffer that no kernel accesses
NOT_ENQUEUED, COMMITTED, COMPLETED, ERROR = 0, 2, 4, 5
SLOTS = 31


class Violation(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise Violation(rule)


class Size(NamedTuple):
    width: int
    height: int
    depth: int


class Object:
    @property
    def kind(self):
        return type(self).__name__

    def retain(self):
        return self.mock.retain(self)

    def dealloc(self):
        pass


class String(Object):
    def __init__(self, text):
        self.text = text
        self._bytes = ctypes.create_string_buffer(text.encode())

    def UTF8String(self):
        return ctypes.addressof(self._bytes)


class Array(Object):
    def __init__(self, items):
        self.items = items

    def count(self):
        return len(self.items)

    def objectAtIndex_(self, index: int):
        require(index < len(self.items), "index beyond the end of an array")
        return self.items[index]

    def dealloc(self):
        for item in self.items:
            self.mock.release(item)


class Error(Object):
    def __init__(self, text):
        self.text = text

    def localizedDescription(self):
        return self.mock.autoreleased(String(self.text))


class CompileOptions(Object):
    fast_math = True
    language = None

    def init(self):
        return self

    def setFastMathEnabled_(self, enabled: bool):
        self.fast_math = enabled

    def setLanguageVersion_(self, version: int):
        self.language = version


class StringClass(NamedTuple):
    mock: object

    def stringWithCString_encoding_(self, characters: int, encoding: int):
        require(encoding == UTF8, "a string is not passed as UTF-8")
        return self.mock.autoreleased(String(ctypes.string_at(characters).decode()))


class CompileOptionsClass(NamedTuple):
    mock: object

    def alloc(self):
        return self.mock.add(CompileOptions())


class ProcessInfo(Object):
    def isOperatingSystemAtLeastVersion_(self, version: Size):
        return tuple(version) <= (self.mock.macos, 0, 0)


class ProcessInfoClass(NamedTuple):
    mock: object

    def processInfo(self):
        return self.mock.autoreleased(ProcessInfo())


CLASSES = {
    0x10: ("NSString", StringClass),
    0x20: ("MTLCompileOptions", CompileOptionsClass),
    0x30: ("NSProcessInfo", ProcessInfoClass),
}


class Buffer(Object):
    def __init__(self, start, length, options, storage=None):
        self.start, self.length, self.options, self.storage = start, length, options, storage

    def contents(self):
        return self.start


class Function(Object):
    def __init__(self, text, name):
        self.text, self.name = text, name


class Library(Object):
    def __init__(self, text):
        self.text = text

    def newFunctionWithName_(self, name: String):
        if kernels.signature(self.text, name.text) is None:
            return None
        return self.mock.add(Function(self.text, name.text))


class Pipeline(Object):
    def __init__(self, function):
        self.text, self.name = function.text, function.name
        self.signature = kernels.signature(self.text, self.name)

    def maxTotalThreadsPerThreadgroup(self):
        return self.mock.max_threads

    def staticThreadgroupMemoryLength(self):
        return self.mock.static_memory


class Device(Object):
    def name(self):
        return self.mock.autoreleased(String("Mock GPU"))

    def maxBufferLength(self):
        return self.mock.max_buffer_length

    def maxThreadgroupMemoryLength(self):
        return self.mock.max_threadgroup_memory

    def newCommandQueue(self):
        return self.mock.add(Queue())

    def _check_buffer(self, length, options):
        require(0 < length <= self.mock.max_buffer_length, f"a buffer of {length} bytes")
        require(options & STORAGE_MODE_MASK == SHARED, "a buffer is not shared with the CPU")

    def newBufferWithLength_options_(self, length: int, options: int):
        self._check_buffer(length, options)
        storage = np.full(length + 256, 0xFF, np.uint8)
        return self.mock.add(Buffer(-(-storage.ctypes.data // 256) * 256, length, options, storage))

    def newBufferWithBytesNoCopy_length_options_deallocator_(
        self, start: int, length: int, options: int, deallocator: int
    ):
        self._check_buffer(length, options)
        page = self.mock.page_size
        require(start % page == 0 and length % page == 0, "a wrap is not of whole pages")
        require(deallocator == 0, "a deallocator is set for memory that XLA owns")
        if not self.mock.wraps:
            return None
        self.mock.wrapped.append((start, length))
        return self.mock.add(Buffer(start, length, options))

    def _report(self, error, text):
        ctypes.c_uint64.from_address(error).value = self.mock.autoreleased(Error(text)).address

    def newLibraryWithSource_options_error_(
        self, source: String, options: CompileOptions, error: int
    ):
        require(options.language, "the language version is not pinned")
        require(options.language <= NEWEST_LANGUAGE[self.mock.macos], "the language is too new")
        self.mock.languages.append(options.language)
        require(not options.fast_math or self.mock.allows_fast_math, "fast math is on")
        self.mock.texts.append(source.text)
        if include := re.search(r'#include (".*")', source.text):
            return self._report(error, f"{include[1]} file not found")
        if problem := self.mock.compile_error and self.mock.compile_error(source.text):
            return self._report(error, problem)
        self._report(error, "Compilation succeeded with: warning: unused function")
        return self.mock.add(Library(source.text))

    def newComputePipelineStateWithFunction_error_(self, function: Function, error: int):
        return self.mock.add(Pipeline(function))


class Queue(Object):
    def commandBuffer(self):
        return self.mock.autoreleased(CommandBuffer())


class Dispatch(NamedTuple):
    pipeline: Pipeline
    slots: dict  # to (Buffer, offset), or to bytes
    memory: int
    groups: Size
    threadgroup: Size


class CommandBuffer(Object):
    """Runs its kernels only when it is waited for, so reading a result too early fails a test."""

    def __init__(self):
        self.thread = threading.get_ident()
        self.state = NOT_ENQUEUED
        self.encoder = self.failure = None
        self.dispatches, self.held = [], []

    def computeCommandEncoder(self):
        require(self.state == NOT_ENQUEUED, "encoding after commit")
        require(self.encoder is None, "a second encoder while one is open")
        self.encoder = self.mock.autoreleased(Encoder(self))
        return self.encoder

    def commit(self):
        require(self.encoder is None, "commit with an encoder still open")
        require(self.state == NOT_ENQUEUED, "a second commit")
        self.state = COMMITTED
        buffers = {item for item in self.held if isinstance(item, Buffer) and item.storage is None}
        spans = sorted((buffer.start, buffer.start + buffer.length) for buffer in buffers)
        overlap = any(b[0] < a[1] for a, b in itertools.pairwise(spans))
        require(not overlap, "two buffers of one command buffer wrap the same page")

    def waitUntilCompleted(self):
        require(self.state != NOT_ENQUEUED, "waiting for ever, for want of a commit")
        self.failure = self.mock.gpu_error
        self.mock.seconds_waited += self.mock.seconds_per_wait
        try:
            for dispatch in [] if self.failure or self.mock.skips_work else self.dispatches:
                kernels.execute(dispatch)
                self.mock.kernels_run.add(dispatch.pipeline.name)
        except RuntimeError as error:
            self.failure = str(error)
        self.state = ERROR if self.failure else COMPLETED

    def status(self):
        return self.state

    def error(self):
        return self.failure and self.mock.autoreleased(Error(self.failure))

    def dealloc(self):
        for item in self.held:
            self.mock.release(item)
        require(self.state != COMMITTED, "the call returns while the GPU still uses its memory")


class Encoder(Object):
    def __init__(self, commands):
        self.commands = commands
        self.pipeline = None
        self.slots, self.memory = {}, {}
        self.ended = False

    def _check_open(self):
        require(not self.ended, "encoding after endEncoding")
        require(threading.get_ident() == self.commands.thread, "an encoder crosses threads")

    def setComputePipelineState_(self, pipeline: Pipeline):
        self._check_open()
        self.pipeline = pipeline
        self.commands.held.append(pipeline.retain())

    def setBuffer_offset_atIndex_(self, buffer: Buffer, offset: int, index: int):
        self._check_open()
        require(index < SLOTS, f"buffer slot {index}")
        require(offset < buffer.length, "an offset is beyond its buffer")
        require(offset % 16 == 0, "an offset is not a multiple of 16")
        self.slots[index] = buffer, offset
        self.commands.held.append(buffer.retain())

    def setBytes_length_atIndex_(self, start: int, length: int, index: int):
        self._check_open()
        require(index < SLOTS, f"buffer slot {index}")
        require(0 < length < 4096, f"setBytes with {length} bytes")
        self.slots[index] = ctypes.string_at(start, length)

    def setThreadgroupMemoryLength_atIndex_(self, length: int, index: int):
        self._check_open()
        require(length % 16 == 0, "a threadgroup length is not a multiple of 16")
        self.memory[index] = length

    def dispatchThreads_threadsPerThreadgroup_(self, threads: Size, threadgroup: Size):
        require(all(threadgroup), "an empty threadgroup")
        groups = Size(*(-(-a // b) for a, b in zip(threads, threadgroup, strict=True)))
        self._dispatch(groups, threadgroup, Size(math.prod(groups), 1, 1))

    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups: Size, threadgroup: Size):
        self._dispatch(groups, threadgroup, groups)

    def _dispatch(self, groups, threadgroup, simulated_groups):
        self._check_open()
        require(self.pipeline, "a dispatch without a pipeline")
        require(all(groups) and all(threadgroup), "an empty grid")
        require(math.prod(threadgroup) <= self.mock.max_threads, "too many threads in a group")
        signature = self.pipeline.signature
        for slot, declaration in signature.buffers.items():
            require(slot in self.slots, f"buffer slot {slot} is not bound")
            by_value = isinstance(self.slots[slot], bytes)
            require(not by_value or "const" in declaration, f"bytes in the writable slot {slot}")
        self._check_aliases(signature)
        memory = self.memory.get(0, 0) if signature.takes_memory else 0
        require(memory or not signature.takes_memory, "threadgroup memory has no length")
        limit = self.mock.max_threadgroup_memory - self.mock.static_memory
        # With both of Metal's validators on, as in the project's CI, the memory counts twice.
        require(memory * (1 + self.mock.validates) <= limit, "too much threadgroup memory")
        slots = {slot: self.slots[slot] for slot in signature.buffers}
        require(kernels.fits(self.pipeline.text, slots), "a pipeline for other parameters")
        dispatch = Dispatch(self.pipeline, slots, memory, simulated_groups, threadgroup)
        self.commands.dispatches.append(dispatch)

    def _check_aliases(self, signature):
        """The compiler assumes that arguments do not overlap, which matters if one is written."""
        bound = [self.slots[slot] for slot in signature.buffers]
        for binding, declaration in zip(bound, signature.buffers.values(), strict=True):
            if "const" not in declaration and not binding[0].options & UNTRACKED:
                require(bound.count(binding) == 1, "a writable argument has an alias")

    def endEncoding(self):
        self._check_open()
        self.ended, self.commands.encoder = True, None

    def dealloc(self):
        require(self.ended, "an encoder is released without endEncoding")
