"""The quick check that a backend must pass before it is chosen unasked."""

from .._backends.backend import CompileError
from .cases import first_use_cases
from .trial import Trial


def check_known_answers(backend: str) -> None:
    """Raises a RuntimeError for a wrong answer, or if no case compiles.

    A kernel that is refused says nothing about the others, and its own calls will go elsewhere.
    """
    cases, refusals = first_use_cases(), []
    for case in cases:
        trial = Trial(case)
        try:
            error = trial.error(trial.compile(backend)())
        except CompileError as refusal:
            refusals.append(refusal)
            continue
        if not trial.accepts(error):
            raise RuntimeError(
                f"it gave a wrong answer for {case.name} (relative error {error:.1e})"
            )
    if len(refusals) == len(cases):
        raise refusals[0]
