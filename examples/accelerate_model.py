"""Makes a language model's training step faster and smaller without editing the model.

The model is plain flax and optax. This prints what `jaxmps.accelerate` finds in it, then the step's
loss, time and temporary memory before and after.
"""

import argparse
import statistics
import timeit

import jax
import optax
from flax import linen as nn

import jaxmps


class LanguageModel(nn.Module):
    layers: int
    width: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(num_heads=4)
            x += attention(nn.RMSNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.RMSNorm()(x))))
        return nn.Dense(self.vocabulary, use_bias=False)(nn.RMSNorm()(x))


def measure(name, loss, params, tokens):
    step = jax.jit(jax.value_and_grad(loss)).lower(params, tokens).compile()
    value, _ = step(params, tokens)
    seconds = timeit.repeat(lambda: jax.block_until_ready(step(params, tokens)), number=1)
    memory = step.memory_analysis()  # None on the device of jax-mps
    size = f"{memory.temp_size_in_bytes / 2**20:.0f} MiB" if memory else "memory unknown"
    print(f"{name}: loss {value:.5f}, {1e3 * statistics.median(seconds):.1f} ms, {size}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--batch-size", type=int, default=16, help="in sequences of 128 tokens")
    args = parser.parse_args(argv)

    model = LanguageModel(args.layers, args.width, args.vocabulary)
    tokens = jax.random.randint(jax.random.key(0), (args.batch_size, 129), 0, args.vocabulary)
    params = jax.jit(model.init)(jax.random.key(1), tokens)

    def loss(params, tokens):
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    print(jaxmps.explain(loss, params, tokens), end="\n\n")
    measure("before", loss, params, tokens)
    measure("after", jaxmps.accelerate(loss), params, tokens)


if __name__ == "__main__":
    main()
