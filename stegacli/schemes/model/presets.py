"""The named presets, each of which selects a network, a fitter, an embedder and their defaults."""

from collections.abc import Callable
from dataclasses import dataclass

from stegacli.errors import InputError
from stegacli.nerv.fitting.grid_fitter import GridFitter
from stegacli.nerv.fitting.job import TrainingJob
from stegacli.nerv.fitting.method import FitMethod
from stegacli.nerv.fitting.time_budget import ThroughputEstimate
from stegacli.nerv.model import NervModel
from stegacli.nerv.nerv import plan_nerv_shapes
from stegacli.nerv.sizing import get_default_segment_length, plan_grid_shapes
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.model.analog_jscc.embedder import AnalogJsccEmbedder
from stegacli.schemes.model.embedder import HiddenImageEmbedder
from stegacli.schemes.model.steganerv.embedder import SteganervEmbedder
from stegacli.schemes.model.steganerv.objectives import NervFitter
from stegacli.settings import Settings

EmbedderFactory = Callable[
    [NervModel, list[NamedImage], TrainingJob, ThroughputEstimate], HiddenImageEmbedder
]


@dataclass(frozen=True)
class ModelPreset(FitMethod):
    name: str
    architecture: str
    create_embedder: EmbedderFactory
    # Whether embedding images changes the network's weights.
    is_fine_tuning: bool


FAST_PRESET = ModelPreset(
    name="fast",
    architecture="grid",
    get_default_segment_length=get_default_segment_length,
    plan_shapes=plan_grid_shapes,
    create_fitter=GridFitter,
    epochs=14,
    min_steps=800,
    compact_step_factor=3,
    min_watchable_steps=10,
    batch_pixels=2_000_000,
    create_embedder=AnalogJsccEmbedder,
    is_fine_tuning=False,
)
PAPER_PRESET = ModelPreset(
    name="paper",
    architecture="nerv",
    get_default_segment_length=None,
    plan_shapes=plan_nerv_shapes,
    create_fitter=NervFitter,
    epochs=300,
    min_steps=1500,
    compact_step_factor=1,
    min_watchable_steps=300,
    batch_pixels=0,
    create_embedder=SteganervEmbedder,
    is_fine_tuning=True,
)
PRESETS = {preset.name: preset for preset in (FAST_PRESET, PAPER_PRESET)}
PRESETS_BY_ARCHITECTURE = {preset.architecture: preset for preset in PRESETS.values()}


def select_preset(settings: Settings, fitted_model: NervModel | None = None) -> ModelPreset:
    """Return the preset of `fitted_model`, or else of `settings`. Reject options that it does not support."""
    preset = PRESETS.get(settings.preset or FAST_PRESET.name)
    if preset is None:
        raise InputError(f"--preset {settings.preset} is unknown", f"Use one of: {', '.join(PRESETS)}.")
    if fitted_model:
        model_preset = PRESETS_BY_ARCHITECTURE[fitted_model.shapes[0].architecture]
        if settings.preset and preset is not model_preset:
            raise InputError(
                f"{fitted_model.source}: was fitted with the preset {model_preset.name}, not {preset.name}",
                "Leave out --preset, or give the video.",
            )
        preset = model_preset
    if settings.paper and preset is not PAPER_PRESET:
        raise InputError(
            f"the mask, α and attention options require the preset paper, not {preset.name}",
            "Add --preset paper.",
        )
    if settings.segment and not preset.get_default_segment_length:
        raise InputError(f"the preset {preset.name} does not support segments", "Leave out --segment.")
    return preset
