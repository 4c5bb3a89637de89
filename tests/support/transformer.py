"""A small language model whose norms and head are ours or plain JAX, sharded as large ones are."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from harness import custom_calls_in
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives_in, make_mesh

import jaxmps

BATCH, LENGTH, WIDTH, CLASSES = 4, 64, 32, 2048
STEPS = 4


def initial_parameters():
    rng = np.random.default_rng(0)
    shapes = dict(embedding=(CLASSES, WIDTH), attention=(3, WIDTH, WIDTH), mlp=(2, WIDTH, WIDTH))
    shapes |= dict(kernel=(WIDTH, CLASSES), gammas=(3, WIDTH), beta=(WIDTH,))
    found = {name: np.float32(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    return found | dict(gammas=found["gammas"] + 1)


def plain_norm(x, gamma, beta=None):
    gap = x if beta is None else x - x.mean(-1, keepdims=True)
    y = gap * jax.lax.rsqrt((gap * gap).mean(-1, keepdims=True) + 1e-5) * gamma[None, None]
    return y if beta is None else y + beta[None, None]


@dataclasses.dataclass(frozen=True)
class Model:
    """The mesh's axes are "data", "sequence" and "vocabulary"."""

    mesh: Mesh
    is_ours: bool

    def sharding(self, *spec):
        return NamedSharding(self.mesh, P(*spec))

    def constrained(self, x, *spec):
        place = (
            jax.sharding.reshard if self.mesh.explicit_axes else jax.lax.with_sharding_constraint
        )
        return place(x, self.sharding(*spec))

    def embedded(self, table, tokens):
        tokenwise = self.sharding("data", "sequence") if self.mesh.explicit_axes else None
        return self.constrained(table.at[tokens].get(out_sharding=tokenwise), "data", "sequence")

    def attended(self, x, weights):
        query, key, value = (x @ w for w in weights)
        key, value = (self.constrained(a, "data") for a in (key, value))
        is_past = np.tri(LENGTH, dtype=bool)[None]
        return jax.nn.softmax(jnp.where(is_past, query @ key.mT, -1e9)) @ value

    def loss(self, p, tokens, labels):
        first, second, last = p["gammas"]
        x = self.embedded(p["embedding"], tokens)
        norm = jaxmps.layer_norm if self.is_ours else plain_norm
        branch = self.attended(norm(x, first, p["beta"]), p["attention"])
        if self.is_ours:
            y, x = jaxmps.add_rms_norm(x, branch, second)
        else:
            y, x = plain_norm(x + branch, second), x + branch
        hidden = norm(x + jax.nn.gelu(y @ p["mlp"][0]) @ p["mlp"][1], last, p["beta"])
        if self.is_ours:
            return jaxmps.linear_cross_entropy(hidden, p["kernel"], labels)
        logs = jax.nn.log_softmax(hidden @ p["kernel"])
        return (
            -jnp.where(labels[..., None] == np.arange(CLASSES)[None, None], logs, 0).sum(-1).mean()
        )

    def step(self, parameters, tokens, labels):
        loss, gradients = jax.value_and_grad(self.loss)(parameters, tokens, labels)
        return jax.tree.map(lambda p, g: p - g, parameters, gradients), loss

    def train(self):
        """The losses, and the compiled step."""
        shardings = {name: self.sharding() for name in initial_parameters()}
        shardings["kernel"] = self.sharding(None, "vocabulary")
        parameters = jax.device_put(initial_parameters(), shardings)
        text = np.random.default_rng(1).integers(0, CLASSES, (BATCH, LENGTH + 1), np.int32)
        batch = jax.device_put((text[:, :-1], text[:, 1:]), self.sharding("data", "sequence"))
        with jax.set_mesh(self.mesh):
            step = jax.jit(self.step, out_shardings=(shardings, self.sharding()))
            compiled = step.lower(parameters, *batch).compile()
        losses = []
        for _ in range(STEPS):
            parameters, loss = compiled(parameters, *batch)
            losses.append(np.asarray(loss))
        return np.stack(losses), compiled


@functools.cache
def losses_on_one_device():
    return Model(make_mesh(data=1, sequence=1, vocabulary=1), is_ours=False).train()[0]


def check_training(mesh):
    losses, compiled = Model(mesh, is_ours=True).train()
    assert losses[-1] < losses[0] - 0.1
    assert len(custom_calls_in(compiled.as_text())) >= 7
    logits = BATCH * LENGTH * CLASSES // mesh.size
    assert not [c for c in collectives_in(compiled.as_text()) if c.size > logits]
    return losses, compiled
