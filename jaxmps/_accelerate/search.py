"""Walks a program and the programs nested in it, finds the sites, and decides which to replace."""

import dataclasses
import itertools

from .._policy import Rules
from . import activations, convolutions, costs
from .activations import ActivationSite, activation_at
from .convolutions import DepthwiseSite, MatmulSite, convolution_at
from .cross_entropy import LossSite
from .gates import gate_after
from .gradients import is_differentiated
from .graph import JaxprGraph, JaxprNode, Program, body_in, reachable, source_of
from .head import heads_around
from .logits import Reading
from .logits_source import exponents_at, logits_behind
from .near_misses import near_miss_at, softmax_miss
from .norm_rules import norm_at, with_neighbours_fused
from .norm_site import NormSite
from .own_norms import own_norm_at
from .replay import Replay, Step, bodies_of, with_bodies, with_original
from .report import Finding
from .resizing import resizings_in
from .resizing_site import NearMiss
from .sites import Site
from .views import Access

_DERIVED = "it is part of a derivative"
_NOTHING_MORE = "it already calls jaxmps, and there is nothing more to fuse"


def _has_symbolic_size(graph: JaxprGraph) -> bool:
    values = (value for node in graph.nodes for value in (*node.inputs, *node.outputs))
    return not all(isinstance(n, int) for v in values for n in getattr(v.type, "shape", ()))


class Search:
    """The sites of one program.

    `rules` is None on a device without kernels. `veto` is a reason to replace nothing, in which
    case the sites are only listed. `is_nested` says that the program is part of another.
    """

    def __init__(
        self,
        program: Program,
        rules: Rules | None,
        veto: str | None = None,
        is_nested: bool = False,
    ) -> None:
        self.graph, self._rules, self._is_nested = JaxprGraph(program), rules, is_nested
        self._veto = veto or (None if rules else "no kernels run on this device")
        self._steps: list[Step] = []
        self._replaced: set[JaxprNode] = set()
        self._seen: set[JaxprNode] = set()
        self._origins: set[JaxprNode] = set()
        self._step_of: dict[JaxprNode, Step] = {}
        self.findings: list[Finding] = []
        if _has_symbolic_size(self.graph):
            self._record(self.graph.nodes[0], "everything here", "some sizes are symbolic")
            return
        for node in self.graph.nodes:
            if node not in self._seen:
                self._visit(node)
        # These come last, so that they never take a view that a norm or a loss would have fused.
        for resizing in resizings_in(self.graph):
            if isinstance(resizing, NearMiss):
                self._record(*resizing)
            else:
                self._decide(resizing, self._why_not(resizing))
        for node in self.graph.nodes:
            if node not in self._seen and (activation := activation_at(node)):
                self._consider_activation(activation)
        for node in self.graph.nodes:
            if node not in self._seen and (found := near_miss_at(node)):
                self._record(node, *found)
        self.findings.sort(key=lambda f: next(n.position for n in f.path if n.position >= 0))

    def replay(self) -> Replay:
        return Replay(self.graph, self._steps, self._replaced)

    def _record(self, node: JaxprNode, title: str, outcome: str, **flags: bool) -> None:
        self.findings.append(Finding((*node.calls, node), title, outcome, **flags))

    def _visit(self, node: JaxprNode) -> None:
        if node.op in ("custom_jvp_call", "custom_vjp_call"):
            body, kind = body_in(node.params), node.op.removesuffix("_call")
            veto: str | None = f"it is inside the {kind} function {source_of(body)[0]}"
            self._enter(node, [Search(body, self._rules, veto, True)])
        elif bodies := bodies_of(node):
            veto = self._veto or (_DERIVED if is_differentiated(node) else None)
            self._enter(node, [Search(body, self._rules, veto, True) for body in bodies])
        elif not node.outputs or not getattr(node.outputs[0].type, "size", 0):
            return
        elif convolution := convolution_at(node):
            self._consider_convolution(convolution)
        elif norm := own_norm_at(self.graph, node) or norm_at(node):
            self._consider_norm(norm)
        elif exponents := exponents_at(node):
            self._consider_softmax(exponents)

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
        if obstacle and is_differentiated(site.origin):
            return _DERIVED
        if not obstacle and isinstance(site, LossSite) and not self._can_wait_for(site):
            return "one of its intermediate values is needed before its result"
        return obstacle or costs.why_slower(site, self._rules, self._replaced)

    def _can_wait_for(self, site: LossSite) -> bool:
        """Whether all that uses the site's early outputs can run after its last."""

        def users(node: JaxprNode) -> list[JaxprNode]:
            # Each output of a replacement waits for all its inputs.
            outputs = self._step_of[node].outputs if node in self._step_of else ()
            return [*node.users, *(user for value in outputs for user in value.users)]

        outputs, end = {site.result, *site.by_products}, site.root.position
        later = {*reachable([user for value in outputs for user in value.users], users)}
        later_inputs = (value in outputs or value.producer in later for value in site.inputs())
        return not any(later_inputs) and not any(n.has_effects and n.position < end for n in later)

    def _decide(self, site: Site, reason: str | None, remark: str = "") -> None:
        """Replaces the site, unless there is a `reason` not to, and records the outcome."""
        self._seen |= site.nodes
        self._origins.add(site.origin)
        if reason:
            self._record(site.origin, site.title, reason)
            return
        assert self._rules
        step, needs_gradient = site.step(), costs.needs_gradient(site, self._rules)
        constants = self.graph.constants
        step = with_original(
            step, site.nodes, constants, needs_gradient, site.keeps_splits, site.constants
        )
        self._steps.append(step)
        self._replaced |= site.nodes
        self._step_of |= dict.fromkeys(site.nodes, step)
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
            self._decide(found, _NOTHING_MORE)
            return
        site = costs.with_best_layout(site)
        reason = self._why_not(site)
        self._decide(dataclasses.replace(site, nodes=found.nodes) if reason else site, reason)
        gate = self._rules and self._rules.fuses_neighbours and not reason and gate_after(site)
        if gate and not self._why_not(gate):
            self._decide(gate, None)

    def _consider_activation(self, found: ActivationSite) -> None:
        sites = [*activations.with_neighbours_fused(found, self._replaced)]
        if found.own_nodes and not (sites := [site for site in sites if site.nodes > found.nodes]):
            self._decide(found, _NOTHING_MORE)
            return
        reasons = [*map(self._why_not, sites)]
        if None in reasons:
            self._decide(sites[reasons.index(None)], None)
        else:
            self._decide(found, reasons[0])

    def _consider_softmax(self, exponents: Access) -> None:
        """Tries the head first, and then the cross entropy alone."""
        reading = Reading(*logits_behind(exponents, is_for_head=True))
        if not self._seen.isdisjoint(node for node in reading.nodes if node.op == "exp"):
            return
        if not (loss := LossSite.of(reading, not self._is_nested)):
            self._seen |= {node for node in reading.nodes if node.op in ("log", "reduce_sum")}
            if found := softmax_miss(reading):
                self._seen.add(found[0])
                self._record(*found)
            return
        heads = heads_around(loss, self.graph.results[0])
        against_head = heads if isinstance(heads, str) else None
        for head in heads if isinstance(heads, list) else ():
            if not (reason := self._why_not(head)):
                return self._decide(head, None)
            against_head = against_head or reason
        # A kernel that reads less of the program may fit where one that reads more does not.
        start = logits_behind(exponents, is_for_head=False)
        ways = (Reading(*start, *reads) for reads in itertools.product([True, False], repeat=2))
        sites = [*filter(None, (LossSite.of(way, not self._is_nested) for way in ways))]
        if site := next((site for site in sites if not self._why_not(site)), None):
            remark = f", without the matmul: {against_head}" if against_head else ""
            return self._decide(site, None, remark)
        reason = self._why_not(sites[0]) if sites else against_head
        self._decide(loss, reason or "its logits are computed twice, and no matmul gives them")
