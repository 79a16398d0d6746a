"""The viewer's gaze points and their weight in the perceptual cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from stegacli.errors import InputError

MAX_FOVEATION = 100


@dataclass(frozen=True)
class ViewingConditions:
    """The values of --gaze and --foveation."""

    gazes: Sequence[tuple[float, float]] = ((0.5, 0.5),)  # (x, y), as fractions of the width and the height
    foveation: float = 1.0

    def __post_init__(self) -> None:
        for x, y in self.gazes:
            if not (0 <= x <= 1 and 0 <= y <= 1):
                raise InputError(
                    f"--gaze {x:g},{y:g} is outside the image",
                    "Give x and y as fractions from 0 to 1, such as 0.3,0.4.",
                )
        if not 0 <= self.foveation <= MAX_FOVEATION:
            raise InputError(
                f"--foveation is {self.foveation:g}; expected 0 to {MAX_FOVEATION}",
                f"Use a weight from 0 to {MAX_FOVEATION}.",
            )
