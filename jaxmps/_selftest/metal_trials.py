"""Gives the automatic choice the trials that Metal must pass. It cannot import them itself."""

from .._backends import metal_choice
from .._backends.metal import METAL
from . import crossover, known_answers


def allow_metal() -> None:
    """From now on Metal is chosen unasked wherever it passes."""
    metal_choice.automatic = metal_choice.AutomaticUse(
        metal_choice.Trials(
            measure_min_bytes=lambda: crossover.saved_or_measured().min_bytes,
            check_answers=lambda: known_answers.check_known_answers(METAL.name),
        )
    )
