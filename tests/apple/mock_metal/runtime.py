"""The Objective-C half of the mock: messages, reference counts and autorelease pools."""

import collections
import ctypes
import inspect
import itertools
import platform
import threading
import traceback

from . import objects
from .objects import Size, Violation, require

WORD = ctypes.c_uint64
_addresses = itertools.count(0x1000, 0x10)  # never reused, so that a stale one is noticed
_selectors = {}  # these outlive a MockMetal, because the host code caches them


class MockMetal:
    """The state of one mock Mac. Tests set its public attributes to inject faults."""

    def __init__(self, wraps=True):
        self.wraps = wraps
        self.macos = 26
        self.validates = True
        self.page_size = 16384
        self.max_buffer_length = 1 << 30
        self.max_threadgroup_memory = 32768
        self.max_threads = 384  # per pipeline; lower than the 1024 that code tends to assume
        self.static_memory = 0
        self.allows_fast_math = False
        self.lists_device = self.has_default_device = True
        self.compile_error = None  # a function from a text to an error message or None
        self.gpu_error = None
        self.skips_work = False
        self.seconds_per_wait = 0  # counted, not slept
        self.nil_from = set()  # selectors

        self.library = None  # its path, once installed
        self.violations = []
        self.seconds_waited = 0
        self.messages = collections.Counter()
        self.texts = []
        self.languages = []  # one for each text
        self.kernels_run = set()
        self.wrapped = []  # (address, length)
        self.live = {}
        self._pools = collections.defaultdict(list)  # by thread
        self._lock = threading.RLock()

    def add(self, instance):
        """Registers an object with one reference, which is the caller's."""
        instance.mock, instance.address, instance.references = self, next(_addresses), 1
        self.live[instance.address] = instance
        return instance

    def autoreleased(self, instance):
        pools = self._pools[threading.get_ident()]
        if pools:
            pools[-1].append(instance)
        else:
            self.violations.append(f"{instance.kind} autoreleased with no pool in place")
        return self.add(instance)

    def retain(self, instance):
        with self._lock:
            instance.references += 1
        return instance

    def release(self, instance):
        with self._lock:
            require(instance.references > 0, f"{instance.kind} released too often")
            instance.references -= 1
            if instance.references == 0:
                del self.live[instance.address]
                instance.dealloc()

    def find(self, address):
        require(address in self.live, "use of an object that was released too often")
        return self.live[address]

    def live_objects(self):
        return collections.Counter(instance.kind for instance in list(self.live.values()))

    def leaks(self):
        """Returns the live objects other than one device, queue and buffer, and the pipelines."""
        kept = collections.Counter(Device=1, Queue=1, Buffer=1, Pipeline=len(self.texts))
        open_pools = collections.Counter(Pool=sum(map(len, list(self._pools.values()))))
        return dict(self.live_objects() + open_pools - kept)

    def call(self, symbol, words):
        """Where Metal would abort or misbehave, this records a violation and returns nil."""
        try:
            result = getattr(self, symbol.decode())(words)
            return result.address if isinstance(result, objects.Object) else int(result or 0)
        except Violation as violation:
            self.violations.append(str(violation))
        except Exception:
            self.violations.append(traceback.format_exc())
        return 0

    def sel_registerName(self, words):
        selector = next(_addresses)
        _selectors[selector] = ctypes.string_at(words[0]).decode()
        return selector

    def objc_getClass(self, words):
        name = ctypes.string_at(words[0]).decode()
        return next((a for a, (n, _) in objects.CLASSES.items() if n == name), 0)

    def objc_release(self, words):
        self.release(self.find(words[0]))

    def objc_autoreleasePoolPush(self, words):
        pools = self._pools[threading.get_ident()]
        pools.append([])
        return len(pools)

    def objc_autoreleasePoolPop(self, words):
        pools = self._pools[threading.get_ident()]
        require(words[0] == len(pools), "a pool is popped out of order or on another thread")
        for instance in reversed(pools.pop()):
            self.release(instance)

    def NSPageSize(self, words):
        return self.page_size

    def MTLCopyAllDevices(self, words):
        return self.add(objects.Array([self.add(objects.Device())] if self.lists_device else []))

    def MTLCreateSystemDefaultDevice(self, words):
        return self.add(objects.Device()) if self.has_default_device else None

    def objc_msgSend(self, words):
        selector = _selectors[words[1]]
        with self._lock:
            self.messages[selector] += 1
        # Messaging nil is legal, but its result of 0 would be mistaken for an answer.
        require(words[0] != 0, f"{selector} sent to nil")
        if words[0] in objects.CLASSES:
            receiver = objects.CLASSES[words[0]][1](self)
        else:
            receiver = self.find(words[0])
        method = getattr(receiver, selector.replace(":", "_"), None)
        require(method, f"{type(receiver).__name__} does not answer {selector}")
        if selector in self.nil_from:
            return None
        parameters = inspect.get_annotations(method).values()
        return method(*(self._argument(kind, i, words) for i, kind in enumerate(parameters)))

    def _argument(self, kind, position, words):
        word = words[2 + position]
        if kind is Size:
            # arm64 passes a large struct by address, and x86-64 on the stack.
            address = word if platform.machine() != "x86_64" else words[6] + 24 * position
            return Size(*(WORD * 3).from_address(address))
        if kind is bool:
            return bool(word & 0xFF)
        if kind is int:
            return word
        require(word != 0, f"nil passed for a {kind.__name__}")
        instance = self.find(word)
        require(isinstance(instance, kind), f"{instance.kind} passed for a {kind.__name__}")
        return instance
