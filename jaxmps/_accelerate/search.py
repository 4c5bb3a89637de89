"""Walks a program and the programs nested in it, finds the sites, and decides which to replace."""

import dataclasses

from .._policy import Rules
from . import convolutions, costs
from .convolutions import DepthwiseSite, MatmulSite, convolution_at
from .cross_entropy import LossSite, cross_entropy_at
from .graph import JaxprGraph, JaxprNode, Program, body_in
from .head import HeadSite, head_around
from .norm_rules import norm_at, with_neighbours_fused
from .norm_site import NormSite
from .own_norms import own_norm_at
from .replay import Replay, Step, bodies_of, with_bodies, with_original
from .report import Finding, near_miss_at
from .resizing import resizings_in
from .resizing_site import NearMiss
from .sites import Site


def _has_symbolic_size(graph: JaxprGraph) -> bool:
    values = (value for node in graph.nodes for value in (*node.inputs, *node.outputs))
    return not all(isinstance(n, int) for v in values for n in getattr(v.type, "shape", ()))


class Search:
    """The sites of one program.

    `rules` is None on a device without kernels. `veto` is a reason to replace nothing, in which
    case the sites are only listed.
    """

    def __init__(self, program: Program, rules: Rules | None, veto: str | None = None) -> None:
        self._graph, self._rules = JaxprGraph(program), rules
        self._veto = veto or (None if rules else "no kernels run on this device")
        self._steps: list[Step] = []
        self._replaced: set[JaxprNode] = set()
        self._seen: set[JaxprNode] = set()
        self._origins: set[JaxprNode] = set()
        self.findings: list[Finding] = []
        if _has_symbolic_size(self._graph):
            self._record(self._graph.nodes[0], "everything here", "some sizes are symbolic")
            return
        for node in self._graph.nodes:
            if node not in self._seen:
                self._visit(node)
        # These come last, so that they never take a view that a norm or a loss would have fused.
        for resizing in resizings_in(self._graph):
            if isinstance(resizing, NearMiss):
                self._record(*resizing)
            else:
                self._decide(resizing, self._why_not(resizing))
        for node in self._graph.nodes:
            if node not in self._seen and (found := near_miss_at(node)):
                self._record(node, *found)
        self.findings.sort(key=lambda f: next(n.position for n in f.path if n.position >= 0))

    def replay(self) -> Replay:
        return Replay(self._graph, self._steps, self._replaced)

    def _record(self, node: JaxprNode, title: str, outcome: str, **flags: bool) -> None:
        self.findings.append(Finding((*node.calls, node), title, outcome, **flags))

    def _visit(self, node: JaxprNode) -> None:
        if node.op in ("custom_jvp_call", "custom_vjp_call"):
            veto: str | None = f"it is inside a {node.op.removesuffix('_call')}"
            self._enter(node, [Search(body_in(node.params), self._rules, veto)])
        elif bodies := bodies_of(node):
            is_derived = node.params.get("differentiated")
            veto = self._veto or ("it is part of a derivative" if is_derived else None)
            self._enter(node, [Search(body, self._rules, veto) for body in bodies])
        elif not node.outputs or not getattr(node.outputs[0].type, "size", 0):
            return
        elif convolution := convolution_at(node):
            self._consider_convolution(convolution)
        elif norm := own_norm_at(self._graph, node) or norm_at(node):
            self._consider_norm(norm)
        elif loss := cross_entropy_at(node):
            self._consider_loss(loss)

    def _enter(self, node: JaxprNode, bodies: "list[Search]") -> None:
        found = [finding for body in bodies for finding in body.findings]
        self.findings += [f._replace(path=(*node.calls, node, *f.path)) for f in found]
        if any(finding.is_replaced for finding in found):
            self._steps.append(with_bodies(node, [body.replay() for body in bodies]))
            self._replaced.add(node)

    def _why_not(self, site: Site) -> str | None:
        if self._veto or not self._rules:
            return self._veto
        if not self._replaced.isdisjoint(site.nodes):
            return "it overlaps another replacement"
        obstacle = site.obstacle() or site.why_gathered()
        return obstacle or costs.why_slower(site, self._rules, self._replaced)

    def _decide(self, site: Site, reason: str | None, remark: str = "") -> None:
        """Replaces the site, unless there is a `reason` not to, and records the outcome."""
        self._seen |= site.nodes
        self._origins.add(site.origin)
        if reason:
            self._record(site.origin, site.title, reason)
            return
        assert self._rules
        step, needs_gradient = site.step(), costs.needs_gradient(site, self._rules)
        constants = self._graph.constants
        step = with_original(step, site.nodes, constants, needs_gradient, site.keeps_splits)
        self._steps.append(step)
        self._replaced |= site.nodes
        flags = dict(is_replaced=True, needs_gradient=needs_gradient)
        self._record(site.origin, site.title, site.replacement + remark, **flags)

    def _consider_convolution(self, found: DepthwiseSite | MatmulSite) -> None:
        if isinstance(found, DepthwiseSite):
            site = convolutions.with_neighbours_fused(found, self._replaced)
            reason = self._why_not(site)
            self._decide(found if reason else site, reason)
        # Elsewhere this is an ordinary convolution, which is not worth a line in `explain`.
        elif self._rules and self._rules.prefers_matmuls:
            self._decide(found, self._why_not(found))

    def _consider_norm(self, found: NormSite) -> None:
        if not self._origins.isdisjoint(found.nodes):
            return  # this is the same norm again, with a gamma that it did not fuse
        site = found if found.obstacle() else with_neighbours_fused(found, self._replaced)
        if site.is_own and (site is found or site.replacement == found.replacement):
            self._decide(found, "it already calls jaxmps, and there is nothing more to fuse")
            return
        site = costs.with_best_layout(site)
        reason = self._why_not(site)
        self._decide(dataclasses.replace(site, nodes=found.nodes) if reason else site, reason)

    def _consider_loss(self, loss: LossSite) -> None:
        head = None if loss.obstacle() else head_around(loss)
        reason = self._why_not(head) if isinstance(head, HeadSite) else head
        if isinstance(head, HeadSite) and not reason:
            self._decide(head, None)
        else:
            remark = f", without the matmul: {reason}" if reason else ""
            self._decide(loss, self._why_not(loss), remark)
