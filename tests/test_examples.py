"""The examples, at a small size. .ci/check-wheel runs train_digits.py."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen as nn
from harness import run
from PIL import Image

pytestmark = pytest.mark.slow

needs_network = pytest.mark.skipif(
    os.environ.get("HF_HUB_OFFLINE") == "1", reason="HF_HUB_OFFLINE=1, and the weights are online"
)


@pytest.fixture
def load(monkeypatch):
    def load(name):
        path = Path(__file__).parent.parent / "examples" / f"{name}.py"
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    return load


def losses(output):
    return [float(value) for value in re.findall(r"loss (\S+)", output)]


def test_gradient_check_passes(load, capsys):
    load("gradient_check").main()
    assert capsys.readouterr().out.count("matches finite differences") == 2


def test_gradient_check_catches_a_gradient_that_is_slightly_wrong(load):
    example = load("gradient_check")

    def wrong(params, x, labels):
        value = (params["w1"] ** 2).sum()
        return value + 1e-6 * jax.lax.stop_gradient(value)

    example.model = wrong
    with pytest.raises(AssertionError, match="VJP cotangent projection"):
        example.main()


@pytest.mark.parametrize("name", ["gradient_check", "custom_kernel"])
def test_what_jax_mps_cannot_run_moves_to_the_cpu(load, monkeypatch, name):
    """A second CPU device stands in for the plugin's."""
    example, (cpu, plugin, *_), used = load(name), jax.devices("cpu"), set()

    def check_grads(function, arguments, *_, **__):
        used.update(function(*arguments).devices())

    monkeypatch.setattr(jax, "default_backend", lambda: "mps")
    monkeypatch.setattr(example, "check_grads", check_grads)
    jax.config.update("jax_default_device", plugin)
    try:
        example.main()
    finally:
        jax.config.update("jax_default_device", None)
    assert used == {cpu}


def test_a_model_is_accelerated_unedited(load, capsys):
    load("accelerate_model").main(["--layers=1", "--vocabulary=8192"])
    output = capsys.readouterr().out
    assert re.search(r"accelerate_model.py:\d+ .* jaxmps.linear_cross_entropy", output)
    # On a GPU the activation is too small to gain.
    assert f"{5 if jax.default_backend() == 'cpu' else 4} of 5 sites replaced" in output
    before, after = map(float, re.findall(r"loss (\S+),", output))
    assert after == pytest.approx(before, rel=1e-4)
    before, after = map(int, re.findall(r"(\d+) MiB", output))
    assert after < before


class Unfused(nn.BatchNorm):
    """flax's layer, with the residual and the activation as separate steps."""

    activation: str | None = None

    def __call__(self, x, residual):
        y = super().__call__(x) + (0 if residual is None else residual)
        return getattr(nn, self.activation)(y) if self.activation else y


@needs_network
def test_pretrained_logits_match_flaxs_layers(load, native_backend):
    example = load("pretrained_resnet")
    arrays = example.pretrained_variables(), example.photograph("china.jpg")[None]
    with jax.default_matmul_precision("highest"):
        ours = run(example.ResNet18().apply, *arrays, backend=native_backend, calls=20)
        example.BatchNorm = Unfused
        theirs = run(lambda *a: example.ResNet18().apply(*a), *arrays, backend="reference")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@needs_network
def test_pretrained_resnet_classifies_and_fine_tunes(load, capsys):
    load("pretrained_resnet").main(["--steps=4", "--batch-size=4", "--crop=64"])
    output = capsys.readouterr().out
    # The photograph is of a tiered tower.
    assert re.match(r"china.jpg: bell cote \d+%, castle \d+%, monastery", output)
    first, *_, last = losses(output)
    assert first == pytest.approx(np.log(2), abs=1e-4) and last < first


@needs_network
def test_gpt2s_logits_match_flaxs_layers(load, native_backend):
    example = load("finetune_gpt2")
    # "Hello, my dog is cute"
    arrays = example.pretrained_params(), np.int32([[15496, 11, 616, 3290, 318, 13779]])

    def logits(params, tokens):
        hidden = example.GPT2().apply({"params": params}, tokens)
        return hidden @ params["wte"]["embedding"].T

    with jax.default_matmul_precision("highest"):
        ours = run(logits, *arrays, backend=native_backend, calls=13)
        example.LayerNorm = nn.LayerNorm
        theirs = run(lambda *a: logits(*a), *arrays, backend="reference")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@needs_network
def test_gpt2_fine_tunes_on_a_users_file(load, capsys, tmp_path):
    example, path = load("finetune_gpt2"), tmp_path / "log.txt"
    path.write_text(example.DEFAULT_TEXT[:600], "utf-16", newline="\r\n")
    example.main([str(path), "--steps=3", "--batch-size=1", "--length=48"])
    output = capsys.readouterr()
    before, after = map(float, re.findall(r"perplexity \w+: (\S+)", output.out))
    # Untrained weights would give tens of thousands.
    assert after < before < 1000 and "3/3" in output.err

    path.write_bytes("café".encode("latin-1"))
    with pytest.raises(SystemExit):
        example.main([str(path)])
    assert "as UTF-8 text" in capsys.readouterr().err


def test_segmentation_learns_and_saves_a_picture(load, capsys, tmp_path):
    picture = tmp_path / "pictures" / "predictions.png"
    load("segmentation").main(["--steps=30", "--depth=1", f"--output={picture}"])
    output = capsys.readouterr().out
    first, last = losses(output)
    assert last < first / 2
    assert float(re.search(r"background: intersection over union (\S+)", output)[1]) > 0.9
    with Image.open(picture) as image:
        bottom_row = np.asarray(image.convert("RGB"))[-image.height // 4 :]
    assert (bottom_row == (0x00, 0x72, 0xB2)).all(-1).any(), "no disc is predicted"


def test_style_transfer_learns_and_saves_a_picture(load, capsys, tmp_path):
    example, picture, style = load("style_transfer"), tmp_path / "new" / "a.png", tmp_path / "b.png"
    Image.new("RGBA", (30, 20), (200, 30, 30, 255)).save(style)
    graph = example.main(["--steps=40", "--width=4", f"--style={style}", f"--output={picture}"])
    output = capsys.readouterr()
    first, last = losses(output.out)
    assert last < first / 2 and "40/40" in output.err
    norms = [source for source in jax.tree.leaves(graph.data_sources, is_norm) if is_norm(source)]
    assert len(norms) == 5 and all((s.gamma != 1).any() and s.beta.any() for s in norms)
    with Image.open(picture) as image:
        red, green, _ = np.asarray(image)[:, -image.height :].mean((0, 1))
    assert red > 2 * green

    style.write_text("not a picture")
    with pytest.raises(SystemExit):
        example.main([f"--style={style}"])
    assert "cannot identify image file" in capsys.readouterr().err


def is_norm(source):
    return hasattr(source, "gamma")
