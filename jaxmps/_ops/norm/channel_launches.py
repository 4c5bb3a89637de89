"""The launches that the norms are made of. See native/kernels/norm/."""

from collections.abc import Mapping, Set

import jax
import numpy as np

from ..._jax.call import Call
from ..._jax.operation import Target
from ..._msl.params import Fields, Value
from ..._plan.builder import dtype_option
from ..._plan.common_launches import add_fill, gather
from ..._plan.device import REDUCED_REALS, ceil_div
from ..._plan.geometry.choice import choose_walk, pack_size_for, whole_plane_walk
from ..._plan.geometry.tile_choice import choose_tiling
from ..._plan.geometry.tiles import Load, Tiling
from ..._plan.geometry.walk import Extent, Purpose, Walk, describe_broadcast
from ..._plan.plan import Buffer, Grid
from .channel_spec import NormInputs, NormSpec
from .moments import Moments

# The inputs that have one number for each channel, and those that have x's shape.
PER_CHANNEL = ("gamma", "beta", "mean", "variance")
PER_ELEMENT = ("x", "residual")
# What the kernels sum for each channel.
_CHANNEL_GRADIENTS = ("gamma", "beta", "mean", "deviation")
_ONE_LAUNCH = {Tiling: "norm_tiles", Walk: "norm_plane"}

# By the kernels' names for them, or for gradients by the name of the input.
Buffers = dict[str, Buffer]


class NormCall(Call):
    """A plan over one x. Methods add launches, and note in `known` the arrays that they make."""

    def __init__(
        self, target: Target, spec: NormSpec, inputs: NormInputs, **more: jax.Array | None
    ) -> None:
        """`more` is for the backward pass: dy, ReLU mask, and the feedback's offsets and roots."""
        super().__init__(target, spec.real)
        self.spec = spec
        self.known = self.operands(inputs._replace(deviation=None)._asdict() | more)
        self.extent = Extent.around(inputs.x.shape, spec.channel_axis)

    def _select(self, *names: str) -> Buffers:
        return {name: self.known[name] for name in names if name in self.known}

    def result(self, name: str) -> Buffer | None:
        return self.known.get(name)

    @property
    def _pack_size(self) -> int:
        return pack_size_for(self._select("x", "residual", "y", "dy", "relu_mask").values())

    def _walk(self, purpose: Purpose) -> Walk:
        return choose_walk(self.setting, self.extent, self._pack_size, purpose)

    def _in_one_launch(self, per_image: bool, *held: str) -> Tiling | Walk | None:
        """The way to sum and write in one launch, if that beats separate ones.

        Either threadgroups hold the named arrays in tiles, or one team sees all of a statistic.
        """
        setting, size = self.setting, self.spec.group_size
        if "mask" not in self.known:
            element_bytes = tuple(self.known[name].dtype.itemsize for name in held)
            has_residual = "residual" in self.known and "y" in self.known
            load = Load(element_bytes, size, has_residual, "shift" in self.known)
            if tiling := choose_tiling(setting, self.extent, self._pack_size, load):
                return tiling
        if per_image and size == 1 and "shift" not in self.known:
            return whole_plane_walk(setting, self.extent, self._pack_size)
        return None

    def _per_channel(self, name: str, dtype: np.dtype | None = None) -> Buffer:
        return self.output(name, [self.extent.planes], dtype)

    def _launch_walk(
        self, kernel: str, way: Walk | Tiling, uses: Buffers, reduced: int, **flags: bool
    ) -> None:
        """`reduced` is how many numbers a walk's threads exchange for each column or team."""
        if isinstance(way, Tiling):
            walk, memory, tiling = way.walk, way.threadgroup_reals, dict(tiling=way.params)
            flags["reduces_across_threadgroups"], uses = (
                way.members > 1,
                uses | self._clear_exchange_buffer(way),
            )
        else:
            walk, memory, tiling = way, reduced and way.threadgroup_reals(reduced), {}
        x, result = self.known["x"], uses.get("y") or uses.get("dy")
        broadcast_kind, mask = describe_broadcast(uses.get("mask"), x.shape, walk.variant)
        is_direct = not walk.planar and self.extent.inner == walk.folds == 1
        # Only what a launch uses enters its options, so that more launches share a compilation.
        options: Fields = dict(
            planar=walk.planar,
            direct=is_direct and "gamma" in uses and not tiling,
            x_dtype=dtype_option(x),
            y_dtype=dtype_option(result),
            residual_dtype=dtype_option(self.known.get("residual") if result else None),
            mask_dtype=dtype_option(uses.get("mask")),
            mask_broadcast=broadcast_kind,
            activation=self.spec.activation if result else "identity",
            uses_relu_mask="relu_mask" in uses,
            shifted="shift" in uses,
            **flags,
        )
        params: Fields = dict(
            options=options,
            walk=walk.params,
            mask=mask,
            variance=self.spec.variance_options._asdict(),
            negative_slope=self.spec.negative_slope,
            **tiling,
        )
        self.launch(kernel, way.grid, params, uses, memory)

    def _clear_exchange_buffer(self, tiling: Tiling) -> Buffers:
        if tiling.members == 1:
            return {}
        exchange_buffer = self.scratch("exchange_buffer", tiling.exchange_shape)
        add_fill(self, exchange_buffer, b"\xff")
        return {"exchange_buffer": exchange_buffer}

    def _launch_finish(
        self,
        kernel: str,
        partials: tuple[int, ...],
        group_size: int,
        uses: Mapping[str, Buffer],
        **more: Value,
    ) -> None:
        grid, layout = gather(self.setting, partials, group_size)
        params = dict(more, partials=layout, channels=self.extent.planes, group_size=group_size)
        self.launch(kernel, grid, params, uses, REDUCED_REALS * grid.threads)

    def _add_statistics(self) -> Buffers:
        self.known["count"] = self._per_channel("count", self.spec.count_dtype)
        self.known |= {name: self._per_channel(name) for name in ("mean", "variance")}
        return self._select(*Moments._fields)

    def add_result(self, save: bool) -> None:
        shape = self.known["x"].shape
        self.known["y"] = self.output("y", shape, self.spec.dtype)
        if save and (relu_mask_shape := self.spec.relu_mask_shape(shape, "residual" in self.known)):
            self.known["relu_mask"] = self.output("relu_mask", relu_mask_shape, np.uint8)

    def run_forward(self) -> tuple[jax.Array, Moments, jax.Array | None]:
        """y, the statistics that were measured, and the ReLU mask."""
        found = self.run(self._select("y", "relu_mask", *Moments._fields))
        return (
            found["y"],
            Moments(*(found[name] for name in Moments._fields)),
            found.get("relu_mask"),
        )

    def measure(self) -> Buffers:
        walk = self._walk(Purpose.REDUCE)
        partials = {"partials": self.scratch("partials", (*walk.partials_shape, 4))}
        self._launch_walk("norm_measure", walk, self._select("x", "mask") | partials, reduced=4)
        moments = self._add_statistics()
        x, mask = self.known["x"], self.known.get("mask")
        self._launch_finish(
            "norm_finish",
            walk.partials_shape,
            1 if "shift" in self.known else self.spec.group_size,
            partials | moments | self._select("x", "mask"),
            mask=describe_broadcast(mask, x.shape, walk.variant)[1],
            size=x.size,
            inner=self.extent.inner,
            x_dtype=dtype_option(x),
            mask_dtype=dtype_option(mask),
        )
        return moments

    def _pool_shifted(self, own: Buffers) -> None:
        """Replaces each channel's own statistics by those of its group."""
        uses = {f"own_{name}": buffer for name, buffer in own.items()}
        uses |= self._add_statistics() | self._select("shift", "mean_differences")
        channels = self.extent.planes
        threads = min(self.setting.threads, channels)
        grid = Grid(self.setting.variant(), ceil_div(channels, threads), threads, channels)
        params = dict(channels=channels, group_size=self.spec.group_size, threads=threads)
        self.launch("norm_shift_pool", grid, params, uses)

    def apply(self) -> None:
        uses = self._select(*PER_ELEMENT, *PER_CHANNEL, "y", "relu_mask")
        self._launch_walk("norm_apply", self._walk(Purpose.MAP), uses, reduced=0)

    def measure_and_apply(self, per_image: bool) -> None:
        if is_shifted := "shift" in self.known:
            self.known["mean_differences"] = self._per_channel("mean_differences")
        if way := self._in_one_launch(per_image, "x"):
            self._add_statistics()
            self._launch_walk(_ONE_LAUNCH[type(way)], way, self.known, reduced=4)
        else:
            moments = self.measure()
            if is_shifted:
                self._pool_shifted(moments)
            self.apply()

    def element_gradients(self, wanted: Set[str]) -> Buffers:
        """Outputs for the wanted gradients that have x's shape."""
        arrays = self._select(*(name for name in PER_ELEMENT if name in wanted))
        return {name: self.output(f"d{name}", b.shape, b.dtype) for name, b in arrays.items()}

    def _launch_backward(
        self, kernel: str, way: Walk | Tiling, out: Buffers, through_statistics: bool, more: Buffers
    ) -> None:
        uses = self._select(*NormInputs._fields, "dy", "relu_mask") | more
        uses |= {f"d{name}": buffer for name, buffer in out.items()}
        if kernel != "norm_plane_backward":
            uses.pop("count", None)
        if "relu_mask" in uses or self.spec.activation == "identity":
            uses.pop("residual", None)
        self._launch_walk(
            kernel,
            way,
            uses,
            reduced=int("dbeta_partials" in uses or "dgamma" in uses),
            sums="dbeta_partials" in uses,
            x_gradient="x" in out,
            residual_gradient="residual" in out,
            through_statistics=through_statistics,
        )

    def channel_gradients(self, also: Buffers, feeds_back: bool = False) -> Buffers:
        """The gradients of gamma, beta and the statistics, and `also`, for fixed statistics.

        With `feeds_back`, the statistics' are turned into the feedback's offsets and roots.
        """
        walk = self._walk(Purpose.REDUCE)
        names = ("dbeta_partials", "dgamma_partials")
        partials = {name: self.scratch(name, walk.partials_shape) for name in names}
        self._launch_backward("norm_backward", walk, also, False, partials)
        found = {name: self._per_channel(f"d{name}") for name in _CHANNEL_GRADIENTS}
        uses = partials | self._select("variance", "gamma", *["count"] * feeds_back)
        uses |= {f"d{name}": buffer for name, buffer in found.items()}
        self._launch_finish(
            "norm_backward_finish",
            walk.partials_shape,
            1,
            uses,
            variance=self.spec.variance_options._asdict(),
            feeds_back=feeds_back,
        )
        return also | found

    def _pool(self, gradients: Buffers) -> Buffers:
        """The feedback from the sums of the statistics' gradients over each group."""
        feedback = {name: self._per_channel(name) for name in ("offsets", "slope_roots")}
        uses = {f"channel_d{name}": gradients[name] for name in ("mean", "deviation")}
        uses |= self._select("variance", "count") | feedback
        shape, size = (1, 1, self.extent.planes, 1), self.spec.group_size
        self._launch_finish(
            "norm_backward_pool", shape, size, uses, variance=self.spec.variance_options._asdict()
        )
        return feedback

    def propagate(self, out: Buffers) -> None:
        """Writes `out`, with what reaches x through the statistics if their gradients are known."""
        feedback = self._select("offsets", "slope_roots")
        walk = self._walk(Purpose.MAP)
        self._launch_backward("norm_backward", walk, out, bool(feedback), feedback)

    def gradients_through_statistics(self, wanted: Set[str], per_image: bool) -> Buffers:
        """For statistics that are x's own: one pass that sums, and for x one that writes."""
        out = self.element_gradients(wanted)
        if "x" not in wanted:
            return self.channel_gradients(out)
        if way := self._in_one_launch(per_image, "x", "dy"):
            out |= {name: self._per_channel(f"d{name}") for name in ("gamma", "beta")}
            self._launch_backward(f"{_ONE_LAUNCH[type(way)]}_backward", way, out, True, {})
            return out
        if self.spec.group_size == 1:
            sums = self.channel_gradients({}, feeds_back=True)
            self.known |= dict(offsets=sums["mean"], slope_roots=sums["deviation"])
        else:
            sums = self.channel_gradients({})
            self.known |= self._pool(sums)
        self.propagate(out)
        return out | dict(gamma=sums["gamma"], beta=sums["beta"])
