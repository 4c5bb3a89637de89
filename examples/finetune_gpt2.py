"""Fine-tunes a pretrained GPT-2 on a text file, and prints its perplexity before and after.

It uses jaxmps's layer norm, and its fused head, which never stores all the logits. The weights
(350 MB) are distilbert/distilgpt2 from huggingface.co, by Hugging Face, under Apache 2.0.
"""

import argparse
import codecs
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import trange

import jaxmps
from jaxmps.linen import LayerNorm

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH, CLASSES, POSITIONS = 6, 12, 768, 50257, 1024
PADDING = -100

DEFAULT_TEXT = "".join(
    f"Log of the Orrow Point light, day {day}. Wind {wind}, sea {sea}. Lamp lit at dusk and put "
    f"out at dawn. {event} Oil in store: {90 - 3 * day} gallons. All is well.\n"
    for day, (wind, sea, event) in enumerate(
        [
            ("north", "rough", "A collier passed close to the reef."),
            ("west", "calm", "Polished the lens and wound the clockwork."),
            ("south", "rising", "The supply boat brought flour and letters."),
            ("east", "heavy", "Fog until noon, so the bell was rung."),
            ("north", "falling", "Mended a pane that a gull had cracked."),
            ("south", "calm", "Two herring boats sheltered in the cove."),
            ("west", "rough", "Painted the gallery rail."),
            ("east", "rising", "A seal slept on the landing all day."),
        ],
        1,
    )
)


class GPT2(nn.Module):
    """Returns the last hidden states. The layers are named as in the checkpoint."""

    @nn.compact
    def __call__(self, tokens):
        def dense(name, x, width):
            return nn.Dense(width, name=name)(x)

        x = nn.Embed(CLASSES, WIDTH, name="wte")(tokens)
        x += nn.Embed(POSITIONS, WIDTH, name="wpe")(jnp.arange(tokens.shape[1])[None])
        for at in (f"h.{layer}." for layer in range(LAYERS)):
            heads = dense(at + "attn.c_attn", LayerNorm(1e-5, name=at + "ln_1")(x), 3 * WIDTH)
            heads = jnp.split(heads.reshape(*tokens.shape, 3 * HEADS, -1), 3, axis=2)
            mixed = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
            x += dense(at + "attn.c_proj", mixed, WIDTH)
            inner = dense(at + "mlp.c_fc", LayerNorm(1e-5, name=at + "ln_2")(x), 4 * WIDTH)
            x += dense(at + "mlp.c_proj", nn.gelu(inner), WIDTH)
        return LayerNorm(1e-5, name="ln_f")(x)


def pretrained_params():
    """Downloads the checkpoint, and converts PyTorch's parameter names to flax's."""
    params = {}
    for key, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        layer, _, name = key.removeprefix("transformer.").rpartition(".")
        if name == "weight":
            matrix = "embedding" if layer in ("wte", "wpe") else "kernel"
            params[layer, "scale" if tensor.ndim == 1 else matrix] = tensor
        elif tensor.ndim == 1:  # the other "biases" are attention's masks
            params[layer, name] = tensor
    return unflatten_dict(params)


def loss(params, windows, reduction="mean"):
    """Each token of a window predicts the next. The head is tied to the embedding."""
    hidden = GPT2().apply({"params": params}, jnp.maximum(windows[:, :-1], 0))
    weights, labels = params["wte"]["embedding"].T, windows[:, 1:]
    return jaxmps.linear_cross_entropy(
        hidden, weights, labels, ignore_index=PADDING, reduction=reduction
    )


def cut_into_windows(tokens, length, batch_size):
    """Cuts the tokens into windows that overlap by one token, padded to fill whole batches."""
    count = -(-(len(tokens) - 1) // (length * batch_size)) * batch_size
    padded = np.pad(tokens, (0, count * length + 1 - len(tokens)), constant_values=PADDING)
    return np.lib.stride_tricks.sliding_window_view(padded, length + 1)[::length]


def perplexity(params, windows, batch_size):
    total_loss = jax.jit(loss, static_argnums=2)
    batches = windows.reshape(-1, batch_size, windows.shape[1])
    total = sum(float(total_loss(params, batch, "sum")) for batch in batches)
    return np.exp(total / (windows[:, 1:] != PADDING).sum())


def fine_tune(params, windows, steps, batch_size, learning_rate):
    optimizer = optax.adam(learning_rate)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, adam_state, batch):
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, adam_state = optimizer.update(gradients, adam_state)
        return optax.apply_updates(params, updates), adam_state, value

    rng, adam_state = np.random.default_rng(0), jax.jit(optimizer.init)(params)
    windows = windows[windows[:, 1] != PADDING]
    for _ in (progress := trange(steps, desc="fine-tuning")):
        batch = rng.choice(windows, batch_size, replace=len(windows) < batch_size)
        params, adam_state, value = step(params, adam_state, batch)
        progress.set_postfix(loss=f"{value:.3f}")
    return params


def read_text(path):
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="in UTF-8; by default a short sample")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help=f"in tokens, up to {POSITIONS}")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args(argv)
    if args.batch_size < 1 or not 1 <= args.length <= POSITIONS:
        parser.error(f"--batch-size must be positive, and --length from 1 to {POSITIONS}")
    try:
        text = read_text(args.text) if args.text else DEFAULT_TEXT
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

    tokens = Tokenizer.from_pretrained(MODEL).compile().encode(text).ids
    if len(tokens) < 16:
        parser.error(f"the text has {len(tokens)} tokens, and needs at least 16")
    # The end of the text is held out for testing, up to eight batches of it.
    held_out = min(len(tokens) // 8, 8 * args.length * args.batch_size)
    training, test = (
        cut_into_windows(part, args.length, args.batch_size)
        for part in (tokens[:-held_out], tokens[-held_out:])
    )
    params = jax.device_put(pretrained_params())
    print(f"{len(tokens)} tokens, of which the last {held_out} are held out")
    print(f"perplexity before: {perplexity(params, test, args.batch_size):.1f}")
    params = fine_tune(params, training, args.steps, args.batch_size, args.learning_rate)
    print(f"perplexity after: {perplexity(params, test, args.batch_size):.1f}")


if __name__ == "__main__":
    main()
