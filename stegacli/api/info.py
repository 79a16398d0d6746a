"""`info`: what a file is, and how much it can carry."""

from dataclasses import dataclass, replace

from stegacli.calls import wrap_api_call
from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import read_image_metadata
from stegacli.media.image.in_memory import ImageLike, create_image_input
from stegacli.pipeline.inputs import open_carrier
from stegacli.pipeline.inspection import inspect_carrier
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.carriers import Carrier, CarrierType, ModelCarrier

# `info` gives only the kind and the version of these.
OPAQUE_KINDS = ("locked decoder", "autoencoder", "attention", "checkpoint", "receipt")


@dataclass(frozen=True)
class Info:
    """Fields that do not apply to the kind are None."""

    kind: str  # picture, video, or one of the kinds in docs/formats.md
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    format: str | None = None
    version: int | None = None
    lossless: bool | None = None
    seconds: float | None = None
    audio: bool | None = None
    parameters: int | None = None
    precision: str | None = None
    default_parameters: int | None = None
    detail_depth: int | None = None
    video_psnr: float | None = None
    room_pixels: int | None = None  # of hidden images, before they must shrink
    attachment_bytes: dict[str, int] | None = None  # after compression, at each precision that holds any
    capacity_bits: dict[str, int] | None = None  # at each level of --survive
    pictures: list[str] | None = None
    segments: int | None = None
    discreet_bits: int | None = None  # at the level none, in an image


@wrap_api_call
def info(file: ImageLike, *, progress: Progress = NO_PROGRESS) -> Info:
    source = create_image_input(file, is_secret=False)
    if container.is_safetensors(source):
        if description := _describe_non_carrier(source):
            return description
        carrier: Carrier = _open_model(source)
    else:
        carrier = open_carrier(source, None, progress)
    capacities = inspect_carrier(carrier, progress)
    return replace(
        _describe_carrier(carrier),
        room_pixels=capacities.image_pixels,
        attachment_bytes=capacities.attachment_bytes,
        capacity_bits={level: 8 * size for level, size in capacities.payload_bytes.items()} or None,
        discreet_bits=None if capacities.secure_bytes is None else 8 * capacities.secure_bytes,
    )


def _describe_carrier(carrier: Carrier) -> Info:
    if isinstance(carrier, ModelCarrier):
        model = carrier.model
        return Info(
            "model",
            *model.size,
            frames=len(model),
            version=container.read_base_header(carrier.source).version,
            seconds=model.playback.duration_seconds,
            audio=bool(model.playback.audio),
            parameters=model.parameter_count,
            precision=model.precision,
            detail_depth=model.detail_depth,
            segments=len(model.segment_ranges),
            video_psnr=model.psnr,
        )
    if carrier.type is CarrierType.IMAGE:
        image_metadata = read_image_metadata(carrier.source)
        page_count = image_metadata.page_count if image_metadata.extra_page_indexes else None
        return Info("picture", *image_metadata.size, frames=page_count, format=image_metadata.format)
    from stegacli.schemes.model.default_model import count_default_parameters

    metadata = carrier.video.metadata
    return Info(
        "video",
        *metadata.size,
        frames=metadata.frame_count,
        format=metadata.format,
        lossless=metadata.is_lossless,
        audio=metadata.has_audio,
        default_parameters=count_default_parameters(metadata),
    )


def _open_model(source: Input) -> ModelCarrier:
    """Unlike `open_carrier`, refuse a damaged model, whose figures would be wrong."""
    from stegacli.nerv.model_video import ModelVideo
    from stegacli.training.devices import select_device

    return ModelCarrier(ModelVideo(source, select_device("cpu")))


def _describe_non_carrier(source: Input) -> Info | None:
    """Describe a stored file that carries nothing itself. Return None for a model."""
    header = container.read_base_header(source)
    if header.kind in OPAQUE_KINDS:
        return Info(header.kind, version=header.version)
    if header.kind == "image model":
        from stegacli.schemes.image.learned.framing import get_capacity_bytes
        from stegacli.schemes.image.learned.model import ImageModelHeader

        learned, _ = container.load_file(source, ImageModelHeader)
        # A model that is too small for encryption carries its raw bits.
        capacity_bits = {"model": 8 * get_capacity_bytes(learned.bits) or learned.bits}
        return Info(
            header.kind, learned.side, learned.side, version=header.version, capacity_bits=capacity_bits
        )
    if header.kind == "decoder":
        from stegacli.schemes.model.decoder_file import load_decoder
        from stegacli.training.devices import select_device

        decoder = load_decoder(source, select_device("cpu"))
        shape = decoder.shape
        return Info(
            "decoder", *shape.size, shape.frames, version=header.version, pictures=decoder.get_output_names()
        )
    return None
