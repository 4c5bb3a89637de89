"""Walks for the losses that reduce over classes. See native/kernels/loss/class_loss.h."""

import dataclasses
import enum
import math

from ..._msl.variants import Layout
from ..device import (
    REDUCED_REALS,
    Setting,
    ceil_div,
    header_constant,
    power_of_two_above,
    power_of_two_below,
)
from . import cpu
from .choice import choose_walk
from .walk import Extent, Purpose, Walk

# Rows of up to this many classes are short: one thread takes a whole row, instead of a team.
_SHORT_ROW_ON_CPU = 512
_SHORT_ROW_ON_GPU = 128
# Plain cross entropy is faster end to end whenever a row fits a CPU's pack.
_SHORT_PLAIN_ROW_ON_CPU = cpu.LARGEST_PACK
# Dense labels are not staged, so their reads do not coalesce, and the limit is lower.
_SHORT_DENSE_ROW_ON_GPU = 24
# With fewer classes than this, a CPU gathers them faster than it sums along rows.
_FEWEST_END_TO_END = 5
# The most threadgroup memory for staged rows. With more, fewer threadgroups would run at once.
_STAGE_BYTES = 22 << 10
# Staged rows of a multiple of this many bytes would have bank conflicts, so each gets padding.
_BANK_CONFLICT_BYTES = 32
_PADDING_BYTES = 16
# With fewer positions than this, it takes a thread for each to fill a GPU.
_POSITIONS_FOR_FULL_PACKS = 1 << 18
_PART_STEPS = int(header_constant("PART_STEPS"))
# Larger teams for the in-place kernel: each size, and the fewest packs in a row that gets it.
_IN_PLACE_TEAMS = {1024: 12288, 512: 2048}
# Steps for each thread of a GPU's team, if there are enough rows to fill the GPU. The forward pass
# takes more, to amortise the reduction that follows a thread's last step.
_ROW_STEPS = {Purpose.ROWS: 20, Purpose.MAP: 4}
# The smallest team for a backward pass with dense labels. A smaller one covers less than a cache
# line, and is up to twice as slow.
_DENSE_WRITING_TEAM = 8
# On a GPU, a slice of a row needs this many steps to be worth merging.
_SLICE_STEPS = 8


class Regime(enum.Enum):
    ROWS = enum.auto()  # a team for each row of classes
    POSITIONS = enum.auto()  # a pack holds one class of several positions
    STAGED = enum.auto()  # a GPU thread for each short row, which it finds in threadgroup memory
    END_TO_END = enum.auto()  # a CPU's pack holds several short rows


@dataclasses.dataclass(frozen=True)
class ClassGeometry:
    setting: Setting
    outer: int
    classes: int
    inner: int
    element_bytes: int  # of the predictions
    pack_size: int
    has_dense_labels: bool = False
    is_plain: bool = False  # class indices, with no option that changes the formula
    in_place: bool = False  # one launch runs the forward and backward passes, always as ROWS
    # Whether these operands allow the options `ragged` and `overhangs` of class_loss.h.
    may_be_ragged: bool = False
    may_overhang: bool = False

    @property
    def positions(self) -> int:
        return self.outer * self.inner

    @property
    def regime(self) -> Regime:
        is_cpu = self.setting.device.is_cpu
        if self.in_place:
            return Regime.ROWS
        if self.inner != 1:
            return Regime.POSITIONS
        short_on_gpu = _SHORT_DENSE_ROW_ON_GPU if self.has_dense_labels else _SHORT_ROW_ON_GPU
        short_on_cpu = _SHORT_PLAIN_ROW_ON_CPU if self.is_plain else _SHORT_ROW_ON_CPU
        if self.outer == 1 or self.classes > (short_on_cpu if is_cpu else short_on_gpu):
            return Regime.ROWS
        if not is_cpu:
            return Regime.STAGED
        return Regime.END_TO_END if self.classes >= _FEWEST_END_TO_END else Regime.POSITIONS

    @property
    def is_chained(self) -> bool:
        """Whether a thread has so many steps along a row that it must sum them in parts."""
        if self.regime is Regime.ROWS:
            return self.forward_walk().slice_steps > 2 * _PART_STEPS
        return self.regime is Regime.POSITIONS and self.classes > 2 * _PART_STEPS

    @property
    def _row_bytes(self) -> int:
        return self.classes * self.element_bytes

    @property
    def is_padded(self) -> bool:
        return self.regime is Regime.STAGED and self._row_bytes % _BANK_CONFLICT_BYTES == 0

    @property
    def _staged_row_bytes(self) -> int:
        return self._row_bytes + _PADDING_BYTES * self.is_padded

    def _position_walk(self) -> Walk:
        setting, is_staged = self.setting, self.regime is Regime.STAGED
        is_few = self.positions * setting.items < _POSITIONS_FOR_FULL_PACKS
        pack_size = 1 if is_staged or is_few else self.pack_size
        extent = Extent(1, 1, self.outer) if self.inner == 1 else Extent(1, self.outer, self.inner)
        walk = choose_walk(setting, extent, pack_size, Purpose.POSITIONS)
        if not is_staged:
            return walk
        fitting = setting.device.threadgroup_bytes // self._staged_row_bytes
        rows = power_of_two_below(min(fitting, _STAGE_BYTES // self._row_bytes))
        return dataclasses.replace(walk, across=min(walk.across, rows))

    def _row_walk(self, purpose: Purpose) -> Walk:
        length, pack_size = self.classes, self.pack_size
        if self.is_ragged:
            pack_size = self._ragged_pack_size
            shift = pack_size - math.gcd(length, pack_size)
            length = ceil_div(length + shift, pack_size) * pack_size
        walk = choose_walk(self.setting, Extent(1, self.outer, length), pack_size, purpose)
        if walk.variant.layout is not Layout.ALIGNED or self.in_place:
            return walk
        setting, packs = self.setting, length // walk.pack_elements
        to_fill_gpu = (
            setting.device.resident_threadgroups * setting.threads // (self.outer * setting.items)
        )
        is_writing_dense = purpose is Purpose.MAP and self.has_dense_labels
        fewest = _DENSE_WRITING_TEAM if is_writing_dense else 2 if packs < 32 else 4
        across = max(power_of_two_below(packs // _ROW_STEPS[purpose]), fewest)
        across = min(walk.across, max(across, power_of_two_below(to_fill_gpu)))
        down = min(setting.threads // across, power_of_two_above(self.outer))
        walk = dataclasses.replace(walk, across=across, down=down)
        is_whole = purpose is Purpose.ROWS or (
            to_fill_gpu <= across and walk.steps < 2 * _ROW_STEPS[purpose] + 2
        )
        return walk.sliced(walk.steps if is_whole else walk.slice_steps)

    @property
    def _ragged_pack_size(self) -> int:
        pack_size = self.setting.variant(self.pack_size).pack_size
        fits = self.may_overhang or self.outer * self.classes % pack_size == 0
        return pack_size if fits else 4

    @property
    def overhangs(self) -> bool:
        return self.is_ragged and self.outer * self.classes % self._ragged_pack_size != 0

    @property
    def is_ragged(self) -> bool:
        if self.setting.device.is_cpu or self.regime is not Regime.ROWS or not self.may_be_ragged:
            return False
        size = self._ragged_pack_size
        fits = self.may_overhang or self.outer * self.classes % size == 0
        return fits and self.classes % size != 0 and self.classes > size

    def _forward_row_walk(self) -> Walk:
        """Rows that are too few to fill the device are cut into slices."""
        walk, device = self._row_walk(Purpose.ROWS), self.setting.device
        wanted = cpu.THREADGROUPS if device.is_cpu else device.resident_threadgroups
        fewest = cpu.SLICE_STEPS if device.is_cpu else _SLICE_STEPS
        slices = min(wanted // (walk.tiles * self.setting.items), walk.steps // fewest)
        return walk.sliced(ceil_div(walk.steps, slices)) if slices > 1 else walk

    @property
    def slices(self) -> int:
        """How many slices the forward pass cuts each row into."""
        return self.forward_walk().slices if self.regime is Regime.ROWS else 1

    def merging_walk(self) -> Walk:
        """The walk of the second launch, which merges the partial results of each row's slices."""
        return choose_walk(self.setting, Extent(1, self.outer, self.slices), 1, Purpose.ROWS)

    def terms_walk(self) -> Walk:
        """The walk of the launch that computes the terms."""
        return self.merging_walk() if self.slices > 1 else self.forward_walk()

    def _in_place_walk(self) -> Walk:
        """Large teams mean few rows in flight, so more of each is in cache for its second read."""
        walk = self._row_walk(Purpose.ROWS)
        if self.setting.device.is_cpu:
            return dataclasses.replace(walk, streams=False)
        packs, most = walk.steps * walk.across, self.setting.threads_with(REDUCED_REALS)
        sizes = [
            size for size, fewest in _IN_PLACE_TEAMS.items() if size <= most and packs >= fewest
        ]
        walk = dataclasses.replace(walk, across=max(sizes, default=walk.across))
        return walk.sliced(walk.steps)

    def forward_walk(self) -> Walk:
        if self.in_place:
            return self._in_place_walk()
        return self._forward_row_walk() if self.regime is Regime.ROWS else self._position_walk()

    def backward_walk(self) -> Walk:
        if self.regime is Regime.ROWS:
            return self._row_walk(Purpose.MAP)
        if not self.setting.device.is_cpu:
            return dataclasses.replace(self._position_walk(), reversed=True)
        are_rows, line = self.inner == 1, cpu.line_of(self.pack_size)
        run = self.classes if are_rows else self.inner
        streams = cpu.streams(self.setting, self.positions * self.classes, run, line, are_rows)
        return dataclasses.replace(self._position_walk(), streams=streams)

    def threadgroup_reals(self, walk: Walk, reduces: bool) -> int:
        """The staged rows and the reduction use the same memory, one after the other."""
        staged = walk.across * self._staged_row_bytes if self.regime is Regime.STAGED else 0
        per_thread = REDUCED_REALS if self.regime is Regime.ROWS else 2
        reduced = per_thread * walk.threads if reduces else 0
        return max(ceil_div(staged, self.setting.real.itemsize), reduced)
