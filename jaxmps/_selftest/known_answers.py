"""The quick check that a backend must pass before it is chosen unasked."""

from .cases import first_use_cases
from .trial import Trial


def known_answer_problem(backend: str) -> str | None:
    for case in first_use_cases():
        trial = Trial(case)
        try:
            error = trial.error(trial.compile(backend)())
        except (RuntimeError, ValueError) as failure:
            return str(failure).rpartition("jaxmps: ")[2]
        if not trial.accepts(error):
            return f"it gave a wrong answer for {case.name} (relative error {error:.1e})"
    return None
