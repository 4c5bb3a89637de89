"""Runs the digits example, the first thing that a Mac's owner tries, with Metal where possible."""

import re
import runpy
import sys

import jax
import numpy as np

from apple.tools import ROOT


def train(monkeypatch, capsys):
    """Returns the backends that ran, each step's loss, and the accuracy."""
    monkeypatch.setattr(sys, "argv", ["train_digits.py", "--epochs=3", "--steps=1"])
    losses = []
    monkeypatch.setattr("tqdm.tqdm.set_postfix", lambda self, loss: losses.append(float(loss)))
    jax.clear_caches()
    runpy.run_path(str(ROOT / "examples" / "train_digits.py"), run_name="__main__")
    backends, accuracy = re.findall(r": (.*)", capsys.readouterr().out)
    return backends, losses, accuracy


def test_metal_trains_as_the_cpu_does(mac, monkeypatch, capsys):
    monkeypatch.setenv("JAXMPS_METAL_MIN_BYTES", "0")
    backends, losses, accuracy = train(monkeypatch, capsys)
    assert backends == "metal"
    # Five norms and a loss each make one forward call and one backward call.
    assert mac.messages["commit"] >= 3 * 12

    monkeypatch.setenv("JAXMPS_BACKEND", "cpu")
    backends, expected_losses, expected_accuracy = train(monkeypatch, capsys)
    assert backends == "cpu" and len(losses) == 3 and losses[-1] < losses[0]
    # They are printed to four places.
    np.testing.assert_allclose(losses, expected_losses, rtol=0, atol=1.5e-4)
    assert accuracy == expected_accuracy
