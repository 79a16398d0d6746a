"""A video fitted as neural networks, and its file format. Only one segment is in memory at a time."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from stegacli.coding.signature_grid import SIGNATURE_GRID_SIZE
from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, Size
from stegacli.media.video.playback import CREDIT_TAGS, MAX_FRAMES, Chapter, PlaybackMetadata
from stegacli.media.video.segmentation import MAX_SEGMENTS, compute_frame_ranges
from stegacli.metrics import convert_mse_to_psnr
from stegacli.nerv.detail import SAMPLES_PER_BLOCK
from stegacli.nerv.segment import PATCH_ERRORS_TENSOR, ModelSegment, parse_segment
from stegacli.nerv.shape import NetworkShape, VideoShape, count_detail_blocks
from stegacli.training.precision import PRECISIONS

MAX_TIMESTAMP = 2**48

RatioTerm = Annotated[int, Field(ge=1, lt=2**31)]
ColourCode = Annotated[int, Field(ge=0, le=255)]
NulFreeText = Annotated[str, Field(pattern="^[^\\x00]*$")]
CreditTag = Annotated[str, Field(pattern=f"^({'|'.join(CREDIT_TAGS)})$")]
Milliseconds = Annotated[int, Field(ge=0, lt=2**40)]
StoredShape = Annotated[NetworkShape, Field(discriminator="architecture")]


@dataclass
class NervModel:
    """A sequence of segments, which are loaded on demand.

    Attributes:
        shapes: The network shape of each segment.
        read_segment_tensors: Returns the stored tensors of the segment with a given index.
        frame_errors: The mean squared error of each frame against the source.
        patch_errors: The mean squared error of each frame's worst patch, for the frames that record it.
        detail_depth: The largest depth of any segment's detail layer.
        layer_parameter_count: The parameters of all detail and shading layers.
    """

    source: Input
    shapes: Sequence[NetworkShape]
    playback: PlaybackMetadata
    precision: str
    device: torch.device
    read_segment_tensors: Callable[[int], container.Tensors]
    frame_errors: list[float] = field(default_factory=list)
    patch_errors: list[float] = field(default_factory=list)
    detail_depth: int = 0
    has_shading: bool = False
    layer_parameter_count: int = 0
    _segment_cache: dict[int, ModelSegment] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return self.segment_ranges[-1].stop

    @cached_property
    def segment_ranges(self) -> list[range]:
        """The frame indices of each segment."""
        return compute_frame_ranges(shape.frames for shape in self.shapes)

    @property
    def size(self) -> Size:
        return self.shapes[0].size

    @property
    def shape(self) -> VideoShape:
        width, height = self.size
        return VideoShape(width=width, height=height, frames=len(self))

    @property
    def parameter_count(self) -> int:
        return self.layer_parameter_count + sum(shape.parameter_count for shape in self.shapes)

    @property
    def psnr(self) -> float:
        """The mean PSNR of the frames against the source, in dB."""
        return fmean(map(convert_mse_to_psnr, self.frame_errors))

    @property
    def patch_psnr(self) -> float | None:
        """The mean PSNR of each frame's worst patch in dB, or None unless every frame records it."""
        if len(self.patch_errors) != len(self):
            return None
        return fmean(map(convert_mse_to_psnr, self.patch_errors))

    def load_segment(self, segment_index: int) -> ModelSegment:
        """Return a new copy of a segment, which the caller may modify."""
        tensors = self.read_segment_tensors(segment_index)
        return parse_segment(self.source, self.shapes[segment_index], tensors, self.precision, self.device)

    def locate_frame(self, frame_index: int) -> tuple[ModelSegment, int]:
        """Return a frame's segment and its index there. The segment is cached, and must not be modified."""
        segment_index = bisect_right(self.segment_ranges, frame_index, key=lambda frames: frames.stop)
        if segment_index not in self._segment_cache:
            self._segment_cache.clear()
            self._segment_cache[segment_index] = self.load_segment(segment_index)
        return self._segment_cache[segment_index], frame_index - self.segment_ranges[segment_index].start

    def render_base_frame(self, frame_index: int) -> torch.Tensor:
        """Return the network's output in levels, without the shading and detail layers."""
        segment, local_index = self.locate_frame(frame_index)
        return segment.render_base_frame(local_index)

    def render_frame(self, frame_index: int) -> Pixels:
        segment, local_index = self.locate_frame(frame_index)
        return segment.render_frame(local_index)

    def render_frames(self) -> Iterator[Pixels]:
        return map(self.render_frame, range(len(self)))


class ModelHeader(container.ContainerHeader, frozen=True):
    """The header of a model file.

    Earlier versions remain valid. Version 1 has one segment and no gates. Version 2 has no subtitles,
    chapters or credits.
    """

    kind: str = "model"
    version: int = 3
    network: StoredShape
    later_networks: Annotated[tuple[StoredShape, ...], Field(max_length=MAX_SEGMENTS - 1)] = ()
    precision: Annotated[str, Field(pattern=f"^({'|'.join(PRECISIONS)})$")]
    time_base: tuple[RatioTerm, RatioTerm]
    pixel_aspect: tuple[RatioTerm, RatioTerm]
    primaries: ColourCode
    transfer: ColourCode
    credits: dict[CreditTag, NulFreeText] = Field(default_factory=dict)
    chapters: tuple[tuple[Milliseconds, Milliseconds, NulFreeText], ...] = ()

    @property
    def shapes(self) -> list[NetworkShape]:
        return [self.network, *self.later_networks]

    @property
    def frame_count(self) -> int:
        return sum(shape.frames for shape in self.shapes)

    @model_validator(mode="after")
    def _validate_segments(self) -> Self:
        if len({(shape.size, shape.architecture) for shape in self.shapes}) > 1:
            raise ValueError("the segments differ in frame size or architecture")
        if self.frame_count > MAX_FRAMES:
            raise ValueError(f"the segments have {self.frame_count:,} frames; the limit is {MAX_FRAMES:,}")
        return self


def write_model(path: Path, model: NervModel, segments: Iterable[container.Tensors]) -> None:
    """Write a model file with the metadata of `model` and the tensors of `segments`, one at a time."""
    playback = model.playback
    header = ModelHeader(
        network=model.shapes[0],
        later_networks=tuple(model.shapes[1:]),
        precision=model.precision,
        time_base=playback.time_base.as_integer_ratio(),
        pixel_aspect=playback.pixel_aspect.as_integer_ratio(),
        primaries=playback.primaries,
        transfer=playback.transfer,
        credits=dict(playback.credits),
        chapters=playback.chapters,
    )
    playback_tensors: container.Tensors = {
        "frames.ticks": np.array(playback.timestamps, np.int64),
        "audio": np.frombuffer(playback.audio, np.uint8),
        "subtitles": np.frombuffer(playback.subtitles, np.uint8),
    }
    groups = (_add_segment_prefix(tensors, index) for index, tensors in enumerate(segments))
    container.write_tensor_groups(path, header, chain([next(groups) | playback_tensors], groups))


def load_model(
    source: Input, device: torch.device, on_damage: container.DamageHandler | None = None
) -> NervModel:
    """Open the model file `source`. Segments after the first are read and validated on demand."""
    header = container.read_header(source, ModelHeader)
    stored_shapes = container.read_tensor_shapes(source)

    playback_shapes = _get_playback_shapes(header)
    frame_error_shapes = _get_per_frame_shapes(header, "frames.errors")
    patch_error_shapes = {
        name: shape
        for name, shape in _get_per_frame_shapes(header, PATCH_ERRORS_TENSOR).items()
        if name in stored_shapes
    }
    expected_shapes = frame_error_shapes | playback_shapes | patch_error_shapes
    tensors = container.read_tensors(source, stored_shapes.keys() & expected_shapes, on_damage)
    container.check_shapes(source, tensors, expected_shapes)
    playback = _parse_playback(source, header, tensors)

    prefixes = [_get_segment_prefix(index) for index in range(len(header.shapes))]
    names_by_prefix = _group_names_by_prefix(stored_shapes.keys() - playback_shapes, prefixes)

    def read_segment_tensors(segment_index: int) -> container.Tensors:
        prefix = prefixes[segment_index]
        segment_tensors = container.read_tensors(source, names_by_prefix[prefix], on_damage)
        return {name.removeprefix(prefix): tensor for name, tensor in segment_tensors.items()}

    def get_row_counts(name: str) -> list[int]:
        """Return the length of each segment's tensor `name`, or 0 where it is missing or a scalar."""
        shapes = [stored_shapes.get(prefix + name) for prefix in prefixes]
        return [shape[0] if shape else 0 for shape in shapes]

    detail_depths = get_row_counts("detail.patterns")
    shaded_frame_counts = get_row_counts("shading.boxes")
    model = NervModel(
        source,
        header.shapes,
        playback,
        header.precision,
        device,
        read_segment_tensors,
        frame_errors=_concatenate_values(tensors, frame_error_shapes),
        patch_errors=_concatenate_values(tensors, patch_error_shapes),
        detail_depth=max(detail_depths),
        has_shading=any(shaded_frame_counts),
        layer_parameter_count=sum(
            map(_count_layer_parameters, header.shapes, detail_depths, shaded_frame_counts)
        ),
    )
    # Loading the first segment exposes most kinds of damage before any work starts.
    model.locate_frame(0)
    return model


def _get_playback_shapes(header: ModelHeader) -> dict[str, tuple[int | None, ...]]:
    """Return the expected shapes of the tensors that belong to no segment."""
    shapes: dict[str, tuple[int | None, ...]] = {"frames.ticks": (header.frame_count + 1,), "audio": (None,)}
    if header.version > 2:
        shapes["subtitles"] = (None,)
    return shapes


def _get_per_frame_shapes(header: ModelHeader, name: str) -> dict[str, tuple[int | None, ...]]:
    """Return the expected shape of each segment's tensor `name`, which has one value per frame."""
    return {_get_segment_prefix(index) + name: (shape.frames,) for index, shape in enumerate(header.shapes)}


def _parse_playback(source: Input, header: ModelHeader, tensors: container.Tensors) -> PlaybackMetadata:
    timestamps = tensors["frames.ticks"].astype(np.int64)
    if timestamps.min() < 0 or timestamps.max() > MAX_TIMESTAMP or (np.diff(timestamps) <= 0).any():
        raise container.create_damage_error(
            source, "the timestamps in frames.ticks are out of range or do not increase"
        )
    return PlaybackMetadata(
        tuple(timestamps.tolist()),
        Fraction(*header.time_base),
        Fraction(*header.pixel_aspect),
        header.primaries,
        header.transfer,
        tensors["audio"].tobytes(),
        tensors["subtitles"].tobytes() if "subtitles" in tensors else b"",
        header.credits,
        tuple(Chapter(*chapter) for chapter in header.chapters),
    )


def _group_names_by_prefix(names: Iterable[str], prefixes: Iterable[str]) -> dict[str, list[str]]:
    """Group tensor names by segment. A name with none of `prefixes` belongs to the first segment."""
    names_by_prefix: dict[str, list[str]] = {prefix: [] for prefix in prefixes}
    for name in names:
        prefix = name.partition(".")[0] + "."
        if prefix not in names_by_prefix:
            prefix = ""
        names_by_prefix[prefix].append(name)
    return names_by_prefix


def _concatenate_values(tensors: container.Tensors, names: Iterable[str]) -> list[float]:
    return list(chain.from_iterable(tensors[name].tolist() for name in names))


def _count_layer_parameters(shape: NetworkShape, detail_depth: int, shaded_frame_count: int) -> int:
    detail_count = detail_depth * (SAMPLES_PER_BLOCK + shape.frames * count_detail_blocks(shape.size))
    return detail_count + shaded_frame_count * SIGNATURE_GRID_SIZE**2


def _add_segment_prefix(tensors: container.Tensors, segment_index: int) -> container.Tensors:
    prefix = _get_segment_prefix(segment_index)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _get_segment_prefix(segment_index: int) -> str:
    """Return the prefix of a segment's tensor names. The first segment has none, as in version 1."""
    return f"{segment_index}." if segment_index else ""
