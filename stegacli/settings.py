"""User settings for training."""

import math
from dataclasses import dataclass, replace

from stegacli.errors import InputError
from stegacli.files.inputs import PathLike

NERV_SIZES = ("S", "M", "L")
MASK_MODES = ("gradient", "update", "none")
DECODER_OPTIMIZERS = ("muon", "adam")
MAX_UNET_LEVELS = 6
MAX_UNET_WIDTH = 1024
MAX_ALPHA = 10


@dataclass(frozen=True)
class PaperOptions:
    """The variants of StegaNeRV."""

    mask: str = "gradient"  # what the mask is applied to: one of MASK_MODES
    alpha: float = 3.0
    rising_alpha: bool = False  # ramp from alpha / 7 in the first stage to alpha in the last
    attention: bool | PathLike = True  # True for the bundled module, False, or a file from train_attention
    decoder_optimiser: str = "muon"  # or adam, at the paper's learning rate
    widths: tuple[int, ...] = (128, 160, 192, 192)  # the channel count of each U-Net level
    # Write the model even if its images are no better than a blank image, or are in the decoder alone.
    keep_failed: bool = False

    def __post_init__(self) -> None:
        _check_choice("--mask", self.mask, MASK_MODES)
        _check_choice("--decoder-optimiser", self.decoder_optimiser, DECODER_OPTIMIZERS)
        has_valid_depth = 0 < len(self.widths) <= MAX_UNET_LEVELS
        if not has_valid_depth or not all(0 < width <= MAX_UNET_WIDTH for width in self.widths):
            raise InputError(
                f"the U-Net's widths are {self.widths}, which are out of range",
                f"Give 1 to {MAX_UNET_LEVELS} widths, each from 1 to {MAX_UNET_WIDTH:,}.",
            )
        if not 0 < self.alpha <= MAX_ALPHA:
            raise InputError(
                f"--alpha is {self.alpha:g}, which is out of range",
                f"Use a number above 0, up to {MAX_ALPHA}.",
            )


@dataclass(frozen=True)
class Settings:
    """The model size, the training budget and the device of a fit."""

    size: int | str | None = None  # the video's parameter count, or one of NERV_SIZES; hidden images add more
    epochs: int | None = None
    seconds: float | None = None  # a time budget for the whole call, as an alternative to `epochs`
    device: str | None = None
    seed: int = 0
    preset: str | None = None  # fast or paper; the default is the preset of a fitted input, or else fast
    paper: PaperOptions | None = None
    segment: int | None = None  # the maximum number of frames in a segment
    cluster: str | None = None  # the address of a Dask scheduler, whose workers fit the segments
    keep_poor: bool = False  # write the result of `seconds` even if its quality is too low to watch

    @property
    def fit_outcome(self) -> "Settings":
        """The settings that determine the fitted video: no device, cluster or image-hiding options."""
        return replace(self, device=None, cluster=None, paper=None)

    def __post_init__(self) -> None:
        if self.epochs is not None and self.seconds is not None:
            raise InputError("--epochs conflicts with --time", "Use --epochs or --time, not both.")
        if isinstance(self.size, str) and self.size not in NERV_SIZES:
            raise InputError(f"--size {self.size} is unknown", "Give a number, or S, M or L.")
        _check_positive("--size", self.size)
        _check_positive("--epochs", self.epochs)
        _check_positive("--time", self.seconds)
        _check_positive("--segment", self.segment)
        if not 0 <= self.seed < 2**63:
            raise InputError(f"--seed {self.seed} is out of range", "Use an integer from 0 to 2^63 - 1.")


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} {value} is unknown", f"Use one of: {', '.join(choices)}.")


def _check_positive(name: str, value: float | str | None) -> None:
    """Require `value` to be positive and finite, if it is a number."""
    if isinstance(value, int | float) and not 0 < value < math.inf:
        raise InputError(f"{name} is {value}; expected a finite number above 0", "It must be above zero.")
