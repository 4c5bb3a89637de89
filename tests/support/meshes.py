"""Meshes of CPU devices, and the traffic in a program that was compiled for one."""

import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

KINDS = [AxisType.Auto, AxisType.Explicit]


def make_mesh(kind=AxisType.Auto, **sizes):
    """`kind` is one for all axes, or a tuple."""
    sizes = sizes or dict(data=4)
    devices = np.reshape(jax.devices("cpu")[: math.prod(sizes.values())], list(sizes.values()))
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(sizes)
    return Mesh(devices, tuple(sizes), axis_types=kinds)


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def put_by_size(tree, mesh, names):
    """`names` gives the mesh axes for every axis of some size."""
    return jax.tree.map(lambda a: put(a, mesh, *map(names.get, np.shape(a))), tree)


class Collective(NamedTuple):
    kind: str
    shapes: list  # of its results, on one device
    is_in_loop: bool

    @property
    def size(self):
        return max(map(math.prod, self.shapes))


def collectives_in(text):
    bodies = set(re.findall(r"body=(%[\w.-]+)", text))
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return [
        Collective(
            kind,
            [tuple(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[([\d,]*)\]", results)],
            computation.split()[0] in bodies,
        )
        for computation in text.strip().split("\n\n")
        for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", computation)
    ]
