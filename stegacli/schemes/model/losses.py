"""How the schemes report content that a new model would lose, or has lost."""

from collections.abc import Sequence

from stegacli.errors import ReadBackError
from stegacli.schemes.protocols import Conflict


def create_loss_conflict(losses: Sequence[str]) -> Conflict | None:
    """`losses` come from a `ModelPlan`."""
    if not losses:
        return None
    return Conflict(
        reasons=[f"the new model would lose {loss}" for loss in losses],
        hint="Add --discard to allow that.",
        notes=[f"Discarding {loss}." for loss in losses],
    )


def create_read_back_error(subject: str, hint: str) -> ReadBackError:
    return ReadBackError(f"{subject}: did not read back from the model, so nothing was written", hint)
