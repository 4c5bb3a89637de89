"""The launches that the norms are made of. See native/kernels/norm_*.metal."""

from typing import Any

import numpy as np

from .._geometry import broadcast
from .._geometry.choice import choose_walk, pack_width
from .._geometry.partials import gather
from .._geometry.walk import MAX_CHAIN, Extent, Purpose, Walk
from .._runtime.plan import Buffer, Plan, stored_type
from .._runtime.target import Target
from .spec import NormInputs, NormSpec
from .statistics import Moments

# A GPU team takes a whole plane only in few steps; larger ones are too few, and overflow the cache.
_MAX_GPU_PLANE_STEPS = 16


class NormPlan(Plan):
    """A plan over one x. Methods add launches, and record in `at` the statistics they make."""

    def __init__(
        self,
        target: Target,
        spec: NormSpec,
        inputs: NormInputs,
        dy: Any = None,
        gates: Any = None,
    ) -> None:
        super().__init__(target, spec.real)
        self.spec = spec
        self.at = NormInputs(*map(self.input, NormInputs._fields, inputs))
        self.dy = self.input("dy", dy)
        self.gates = self.input("gates", gates)
        self.y: Buffer | None = None
        self.extent = Extent.around(inputs.x.shape, spec.channel_axis)

    def _walk(self, purpose: Purpose) -> Walk:
        width = pack_width([self.at.x, self.at.residual, self.y, self.dy, self.gates])
        return choose_walk(self, self.extent, width, purpose)

    def _per_channel(self, name: str, dtype: Any = None) -> Buffer:
        return self.output(name, [self.extent.channels], dtype)

    def _params(self, walk: Walk, uses: dict[str, Any], **flags: bool) -> dict[str, Any]:
        """Only what a launch uses enters its options, so that more launches share a compilation."""
        spread, mask = broadcast.describe(uses.get("mask"), self.at.x.shape, walk.variant)
        result = uses.get("y") or uses.get("dy")
        direct = not walk.planar and self.extent.inner == 1 and walk.folds == 1
        options = dict(
            planar=walk.planar,
            direct=direct and "gamma" in uses,
            x_type=stored_type(self.at.x),
            y_type=stored_type(result),
            residual_type=stored_type(self.at.residual if result else None),
            mask_type=stored_type(uses.get("mask")),
            mask_spread=spread,
            activation=self.spec.activation if result else "identity",
            gated=uses.get("gates") is not None,
            **flags,
        )
        return dict(
            options=options,
            walk=walk.params,
            mask=mask,
            epsilon=self.spec.epsilon,
            leak=self.spec.leak,
        )

    def _finish(
        self, kernel: str, partials: tuple[int, ...], group_size: int, /, **buffers: Buffer
    ) -> None:
        grid, layout = gather(self, partials, group_size)
        params = dict(
            partials=layout,
            channels=self.extent.channels,
            group_size=group_size,
            epsilon=self.spec.epsilon,
        )
        self.launch(kernel, grid, params, 5 * grid.threads, **buffers)

    def _select(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.at, name) for name in names}

    def _add_statistics(self) -> Moments:
        count = self._per_channel("count", self.spec.count_dtype)
        moments: Any = Moments(self._per_channel("mean"), self._per_channel("variance"), count)  # type: ignore[arg-type]
        self.at = self.at._replace(**moments._asdict())
        return moments

    def add_result(self, save: bool) -> None:
        self.y = self.output("y", self.at.x.shape, self.spec.dtype)
        shape = self.spec.gates_shape(self.at) if save else None
        self.gates = shape and self.output("gates", shape, np.uint8)

    def whole_planes(self) -> Walk | None:
        """The walk in which a team sees all of a statistic, if that is a good way to do it."""
        if self.spec.group_size != 1 or not self._walk(Purpose.REDUCE).planar:
            return None
        walk = self._walk(Purpose.PLANES)
        most = MAX_CHAIN if self.target.is_cpu else _MAX_GPU_PLANE_STEPS
        return walk if walk.lines == 1 and walk.steps <= most else None

    def measure(self) -> Moments:
        walk = self._walk(Purpose.REDUCE)
        partials = {"partials": self.scratch("partials", (*walk.partials_shape, 4))}
        uses = self._select("x", "mask") | partials
        self.launch(
            "norm_measure", walk.grid, self._params(walk, uses), walk.threadgroup_reals(4), **uses
        )
        moments = self._add_statistics()
        buffers = partials | moments._asdict()
        self._finish("norm_finish", walk.partials_shape, self.spec.group_size, **buffers)
        return moments

    def apply(self) -> None:
        walk = self._walk(Purpose.MAP)
        uses = self._select("x", "residual", "mean", "variance", "gamma", "beta")
        uses |= dict(y=self.y, gates=self.gates)
        self.launch("norm_apply", walk.grid, self._params(walk, uses), **uses)

    def measure_and_apply(self, walk: Walk) -> Moments:
        moments = self._add_statistics()
        uses = self.at._asdict() | dict(y=self.y, gates=self.gates)
        self.launch(
            "norm_plane", walk.grid, self._params(walk, uses), walk.threadgroup_reals(4), **uses
        )
        return moments

    def element_gradients(self, wanted: NormInputs) -> NormInputs:
        """Outputs for the wanted gradients that have x's shape."""
        shape, at = self.at.x.shape, self.at
        return NormInputs(
            x=self.output("dx", shape, at.x.dtype) if wanted.x else None,
            residual=self.output("dresidual", shape, at.residual.dtype)
            if wanted.residual
            else None,
        )

    def _launch_backward(
        self, kernel: str, walk: Walk, out: NormInputs, through_statistics: bool, **more: Any
    ) -> None:
        uses = self.at._asdict() | dict(dy=self.dy, gates=self.gates, **more)
        uses |= dict(dx=out.x, dresidual=out.residual)
        if self.gates is not None or self.spec.activation == "identity":
            uses["residual"] = None
        params = self._params(
            walk,
            uses,
            sums="plain_sums" in more,
            x_gradient=out.x is not None,
            residual_gradient=out.residual is not None,
            through_statistics=through_statistics,
        )
        reduces = "plain_sums" in more or "dgamma" in more
        self.launch(kernel, walk.grid, params, walk.threadgroup_reals(1) * reduces, **uses)

    def channel_gradients(self, also: NormInputs) -> NormInputs:
        """The gradients of gamma, beta and the statistics, and `also`, for fixed statistics."""
        walk = self._walk(Purpose.REDUCE)
        names = ("plain_sums", "centred_sums")
        partials = {name: self.scratch(name, walk.partials_shape) for name in names}
        self._launch_backward("norm_backward", walk, also, False, **partials)
        found = {
            name: self._per_channel(f"d{name}") for name in ("gamma", "beta", "mean", "variance")
        }
        buffers = partials | self._select("variance", "gamma") | {b.name: b for b in found.values()}
        self._finish("norm_backward_finish", walk.partials_shape, 1, **buffers)
        return also._replace(**found)

    def pool(self, dmean: Buffer, dvariance: Buffer) -> tuple[Buffer, Buffer]:
        """Sums the statistics' gradients over each group."""
        if self.spec.group_size == 1:
            return dmean, dvariance
        pooled = {name: self._per_channel(f"group_{name}") for name in ("dmean", "dvariance")}
        self._finish(
            "norm_backward_pool",
            (1, 1, self.extent.channels, 1),
            self.spec.group_size,
            channel_dmean=dmean,
            channel_dvariance=dvariance,
            **pooled,
        )
        return pooled["dmean"], pooled["dvariance"]

    def propagate(self, out: NormInputs, dmean: Any = None, dvariance: Any = None) -> None:
        """Writes `out`, with what reaches x through the statistics if their gradients are given."""
        walk = self._walk(Purpose.MAP)
        self._launch_backward(
            "norm_backward", walk, out, dmean is not None, dmean=dmean, dvariance=dvariance
        )

    def gradients_through_statistics(self, wanted: NormInputs) -> NormInputs:
        """For statistics that are x's own: one pass that sums, and for x one that writes."""
        out = self.element_gradients(wanted)
        if not wanted.x:
            return self.channel_gradients(out)
        sums = self.channel_gradients(NormInputs())
        self.propagate(out, *self.pool(sums.mean, sums.variance))
        return out._replace(gamma=sums.gamma, beta=sums.beta)

    def plane_gradients(self, walk: Walk, out: NormInputs) -> NormInputs:
        dgamma, dbeta = self._per_channel("dgamma"), self._per_channel("dbeta")
        self._launch_backward("norm_plane_backward", walk, out, True, dgamma=dgamma, dbeta=dbeta)
        return out._replace(gamma=dgamma, beta=dbeta)
