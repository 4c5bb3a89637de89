"""The kernel launches of batch, instance and group norm. See native/kernels/norm/."""

from collections.abc import Mapping, Set

import jax
import numpy as np

from ..._jax.call import Call
from ..._jax.operation import Gradients, Target
from ..._msl.params import Fields, Value
from ..._plan.builder import add_fill, dtype_option, gather
from ..._plan.device import REDUCED_REALS, ceil_div
from ..._plan.geometry.choice import choose_walk, pack_size_for, whole_plane_walk
from ..._plan.geometry.tiles import Load, Tiling, choose_tiling
from ..._plan.geometry.walk import Extent, Purpose, Walk, describe_broadcast
from ..._plan.plan import Buffer, Grid
from .moments import Moments
from .spec import NormInputs, NormSpec, ReluMask

# The inputs that have one number for each channel, and those that have x's shape.
PER_CHANNEL = ("gamma", "beta", "mean", "variance")
PER_ELEMENT = ("x", "residual")
# The gradients that the kernels sum for each channel.
_CHANNEL_GRADIENTS = ("gamma", "beta", "mean", "deviation")
_ONE_LAUNCH = {Tiling: "norm_tiles", Walk: "norm_plane"}

# Keyed by the kernels' argument names. Gradients are keyed by the input's name, without the d.
Buffers = dict[str, Buffer]


class NormCall(Call):
    """One custom call on x. Each public method adds its launches, and runs them.

    `known` holds the inputs, and the buffers that the launches so far have written.
    """

    def __init__(
        self, target: Target, spec: NormSpec, inputs: NormInputs, **more: jax.Array | None
    ) -> None:
        """`more` adds or replaces arrays: dy, the ReLU mask, the `Feedback` of propagate.h."""
        super().__init__(target, spec.real)
        self.spec = spec
        self.known = self.operands(inputs._replace(deviation=None)._asdict() | more)
        self.extent = Extent.around(self.known["x"].shape, spec.channel_axis)

    def _select(self, *names: str) -> Buffers:
        return {name: self.known[name] for name in names if name in self.known}

    @property
    def _pack_size(self) -> int:
        return pack_size_for(self._select("x", "residual", "y", "dy", "relu_mask").values())

    def _walk(self, purpose: Purpose) -> Walk:
        return choose_walk(self.setting, self.extent, self._pack_size, purpose)

    def _in_one_launch(self, per_image: bool, *held: str) -> Tiling | Walk | None:
        """Returns a way to reduce and write in one launch, or None if separate launches are faster.

        Either threadgroups hold tiles of the named arrays, or one team reads a whole plane.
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
            flags["reduces_across_threadgroups"] = way.members > 1
            if way.members > 1:
                buffer = self.scratch("exchange_buffer", way.exchange_shape)
                add_fill(self, buffer, b"\xff")  # marks every entry as not yet written
                uses = uses | {"exchange_buffer": buffer}
        else:
            walk, memory, tiling = way, reduced and way.threadgroup_reals(reduced), {}
        x, result = self.known["x"], uses.get("y") or uses.get("dy")
        broadcast_kind, mask = describe_broadcast(uses.get("mask"), x.shape, walk.variant)
        is_direct = not walk.planar and self.extent.inner == walk.folds == 1
        # Only what a launch uses enters its options, so that more launches share one binary.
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

    def _add_y(self, save: bool) -> None:
        shape = self.known["x"].shape
        self.known["y"] = self.output("y", shape, self.spec.dtype)
        if save and (relu_mask_shape := self.spec.relu_mask_shape(shape, "residual" in self.known)):
            self.known["relu_mask"] = self.output("relu_mask", relu_mask_shape, np.uint8)

    def _launch_measure(self) -> Buffers:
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

    def _launch_apply(self) -> None:
        uses = self._select(*PER_ELEMENT, *PER_CHANNEL, "y", "relu_mask")
        self._launch_walk("norm_apply", self._walk(Purpose.MAP), uses, reduced=0)

    def measure(self) -> Moments:
        return Moments(**self.run(self._launch_measure()))

    def normalize(self, save: bool) -> tuple[jax.Array, ReluMask]:
        """Normalises by the statistics among the inputs."""
        self._add_y(save)
        self._launch_apply()
        found = self.run(self._select("y", "relu_mask"))
        return found["y"], found.get("relu_mask")

    def measure_and_normalize(
        self, save: bool, per_image: bool
    ) -> tuple[jax.Array, Moments, ReluMask, jax.Array | None]:
        """The last result is None unless there is a shift: see `NormalizeShiftedImage`."""
        self._add_y(save)
        if is_shifted := "shift" in self.known:
            self.known["mean_differences"] = self._per_channel("mean_differences")
        if way := self._in_one_launch(per_image, "x"):
            self._add_statistics()
            self._launch_walk(_ONE_LAUNCH[type(way)], way, self.known, reduced=4)
        else:
            own = self._launch_measure()
            if is_shifted:
                self._pool_shifted(own)
            self._launch_apply()
        found = self.run(self._select("y", "relu_mask", "mean_differences", *Moments._fields))
        moments = Moments(*(found[name] for name in Moments._fields))
        return found["y"], moments, found.get("relu_mask"), found.get("mean_differences")

    def _element_gradients(self, wanted: Set[str]) -> Buffers:
        """Adds an output for each wanted gradient that has x's shape."""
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

    def _channel_gradients(self, also: Buffers, feeds_back: bool = False) -> Buffers:
        """Sums the per-channel gradients, and writes those in `also`, for constant statistics.

        With `feeds_back`, the statistics' gradients are stored as the `Feedback` instead.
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
        """Sums the statistics' gradients over each group, and returns the `Feedback`."""
        feedback = {name: self._per_channel(name) for name in ("offsets", "slope_roots")}
        uses = {f"channel_d{name}": gradients[name] for name in ("mean", "deviation")}
        uses |= self._select("variance", "count") | feedback
        shape, size = (1, 1, self.extent.planes, 1), self.spec.group_size
        self._launch_finish(
            "norm_backward_pool", shape, size, uses, variance=self.spec.variance_options._asdict()
        )
        return feedback

    def _propagate(self, out: Buffers) -> None:
        """Writes the gradients in `out`. x's includes the `Feedback`, if that is known."""
        feedback = self._select("offsets", "slope_roots")
        walk = self._walk(Purpose.MAP)
        self._launch_backward("norm_backward", walk, out, bool(feedback), feedback)

    def gradients(self, wanted: Set[str]) -> Gradients:
        """For statistics that are inputs. It reads x and dy once."""
        out = self._element_gradients(wanted)
        if not wanted <= {*PER_ELEMENT}:
            return self.run(self._channel_gradients(out))
        self._propagate(out)
        return self.run(out)

    def gradients_through_statistics(self, wanted: Set[str], per_image: bool) -> Gradients:
        """For statistics measured from x. It sums their gradients, and then writes dx."""
        out = self._element_gradients(wanted)
        if "x" not in wanted:
            return self.run(self._channel_gradients(out))
        if way := self._in_one_launch(per_image, "x", "dy"):
            out |= {name: self._per_channel(f"d{name}") for name in ("gamma", "beta")}
            self._launch_backward(f"{_ONE_LAUNCH[type(way)]}_backward", way, out, True, {})
            return self.run(out)
        if self.spec.group_size == 1:
            sums = self._channel_gradients({}, feeds_back=True)
            self.known |= dict(offsets=sums["mean"], slope_roots=sums["deviation"])
        else:
            sums = self._channel_gradients({})
            self.known |= self._pool(sums)
        self._propagate(out)
        return self.run(out | dict(gamma=sums["gamma"], beta=sums["beta"]))
