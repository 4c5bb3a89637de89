"""The launches of the row norms. See native/kernels/row_norm/."""

from collections.abc import Mapping, Set

import jax
import numpy as np

from ..._jax.call import Call
from ..._jax.operation import Target
from ..._msl.params import Fields
from ..._plan.builder import dtype_option, gather, launch_sums
from ..._plan.geometry.choice import pack_size_for
from ..._plan.geometry.rows import Rows, RowWalk, Work, row_walk
from ..._plan.geometry.walk import describe_broadcast
from ..._plan.plan import Buffer
from .spec import BRANCH_PARTS, ROW_PARAMETERS, RowNormSpec

_AFFINE = ("gamma", "beta")
# How many numbers the kernels' RowMoments holds.
_MOMENTS = 5

_Buffers = Mapping[str, Buffer | None]


class RowNormCall(Call):
    """One custom call. The arrays have the kernels' names, and the shapes of `RowLayout`."""

    def __init__(self, target: Target, spec: RowNormSpec, arrays: Mapping[str, jax.Array]) -> None:
        super().__init__(target, spec.real)
        self.spec = spec
        self.given = self.operands(arrays)
        self.shape = arrays["x"].shape
        self.has_parts = not arrays.keys().isdisjoint(BRANCH_PARTS)
        period = next((arrays[name].shape[0] for name in ROW_PARAMETERS if name in arrays), 1)
        self.rows = Rows(self.shape[0], self.shape[1], period)

    def _walk(self, work: Work) -> RowWalk:
        pack_size = pack_size_for(map(self.given.get, ("x", "branch", "dy")))
        return row_walk(self.setting, self.rows, pack_size, work, "mask" in self.given)

    def _launch(self, kernel: str, walk: RowWalk, buffers: _Buffers, **flags: str | bool) -> None:
        spec, get = self.spec, buffers.get
        broadcast_kind, mask = describe_broadcast(get("mask"), self.shape, walk.teams.variant)
        branch_kind, branch_mask = describe_broadcast(
            get("branch_mask"), self.shape, walk.teams.variant
        )
        branch: Fields = dict(
            dtype=dtype_option(get("branch") or get("dbranch")),
            has_bias="branch_bias" in buffers,
            has_scale="branch_scale" in buffers,
            has_mask="branch_mask" in buffers,
            mask_broadcast=branch_kind,
            scale_gradient="dbranch_scale" in buffers,
        )
        options: Fields = dict(
            **walk.options,
            centred=spec.centred,
            x_dtype=dtype_option(get("x")),
            branch=branch,
            total_dtype=dtype_option(get("total") or get("dtotal")),
            y_dtype=dtype_option(get("y") or get("dy")),
            mask_dtype=dtype_option(get("mask")),
            mask_broadcast=broadcast_kind,
            has_gamma="gamma" in self.given,
            has_beta="beta" in self.given,
            has_epsilon="epsilon" in buffers,
            activation=spec.activation,
            **flags,
        )
        params: Fields = dict(
            options=options,
            walk=walk.params,
            mask=mask,
            branch_mask=branch_mask,
            epsilon=spec.epsilon,
            negative_slope=spec.negative_slope,
        )
        memory = walk.threadgroup_reals(pooled=bool(flags.get("pooled")))
        self.launch(kernel, walk.grid, params, buffers, memory)

    def _statistics(self, save: bool) -> dict[str, Buffer]:
        names = ["means"] * self.spec.centred + ["rstds"]
        names += ["counts"] * ("mask" in self.given)
        make = self.output if save else self.scratch
        return {name: make(name, self.shape[:1]) for name in names}

    def forward(self, total_dtype: np.dtype, save: bool) -> dict[str, Buffer]:
        work = Work.ADDING_FORWARD if "branch" in self.given else Work.FORWARD
        walk = self._walk(Work.BRANCH_FORWARD if self.has_parts else work)
        y, total = dict(y=self.output("y", self.shape, self.spec.dtype)), {}
        if "branch" in self.given:
            total["total"] = self.output("total", self.shape, total_dtype)
        statistics = self._statistics(save) if save or walk.tiles > 1 else {}
        if walk.tiles == 1:
            every = self.given | y | total | statistics
            self._launch("row_norm", walk, every, stage=walk.stage, saves=save)
            return y | total | statistics

        shape = (1, walk.tiles, self.rows.count, 1)
        partials = dict(partials=self.scratch("moments", (*shape, _MOMENTS)))
        self._launch("row_norm", walk, self.given | total | partials, stage="measure")
        grid, merged = gather(self.setting, shape)
        options: Fields = dict(
            centred=self.spec.centred,
            mask_dtype=dtype_option(self.given.get("mask")),
            has_epsilon="epsilon" in self.given,
        )
        params: Fields = dict(options=options, partials=merged, epsilon=self.spec.epsilon)
        buffers = dict(**partials, **statistics, epsilon=self.given.get("epsilon"))
        self.launch("row_norm_finish", grid, params, buffers, _MOMENTS * grid.threads)
        inputs = {name: self.given.get(name) for name in _AFFINE}
        inputs["x"] = total.get("total", self.given["x"])
        inputs |= {name: buffer.as_input() for name, buffer in statistics.items()}
        self._launch("row_norm", walk, inputs | y, stage="apply")
        return y | total | (statistics if save else {})

    def _given_without(self, *names: str) -> dict[str, Buffer]:
        return {name: buffer for name, buffer in self.given.items() if name not in names}

    def _row_sums(self) -> dict[str, Buffer]:
        """Computes the two sums that dx needs for each row, if the rows are split into tiles."""
        walk, names = self._walk(Work.BACKWARD), ("slopes", "shifts")
        shape = (1, walk.tiles, self.rows.count, 1)
        partials = {name: self.scratch(f"{name}_partials", shape) for name in names}
        inputs = self._given_without("dtotal", "branch", *BRANCH_PARTS)
        self._launch("row_norm_backward", walk, inputs | partials, stage="measure", x_gradient=True)
        sums = {name: self.scratch(name, self.shape[:1]) for name in names}
        launch_sums(self, [(partials[name], sums[name]) for name in names])
        return {name: buffer.as_input() for name, buffer in sums.items()}

    def backward(self, wanted: Set[str]) -> dict[str, Buffer]:
        """If the branch has any parts, x is the total. The result may have more than is wanted."""
        if self.has_parts:
            # The kernel has no options to skip these, since training always needs them.
            wanted = wanted | (self.given.keys() & {"x", "branch", "branch_bias"})
        summed = [name for name in ROW_PARAMETERS if name in wanted]
        work = Work.SUMMING_BACKWARD if summed else Work.BACKWARD
        walk = self._walk(Work.BRANCH_BACKWARD if self.has_parts else work)
        out = {name: self.output(f"d{name}", self.given[name].shape) for name in summed}
        shape = (1, walk.partial_rows, self.rows.period * self.rows.length, 1)
        has_partials = walk.partial_rows > 1
        written = {
            f"d{name}": self.scratch(f"d{name}_partials", shape) if has_partials else out[name]
            for name in summed
        }
        for name in (name for name in ("x", "branch") if name in wanted):
            out[name] = self.output(f"d{name}", self.shape, self.given[name].dtype)
            written[f"d{name}"] = out[name]
        if "x" in wanted and walk.tiles > 1:
            written |= self._row_sums()
        inputs = self.given if "branch_scale" in wanted else self._given_without("branch")
        self._launch(
            "row_norm_backward",
            walk,
            inputs | written,
            stage=walk.stage,
            pooled=bool(summed) and walk.is_pooled,
            **{f"{name}_gradient": name in wanted for name in ("x", *_AFFINE)},
        )
        pairs = [(written[f"d{name}"], out[name]) for name in summed if has_partials]
        for start in range(0, len(pairs), 2):
            launch_sums(self, pairs[start : start + 2], reads_whole_sectors=True)
        return out
