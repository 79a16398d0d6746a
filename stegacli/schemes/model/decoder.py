"""The decoder: the secret half of a model and decoder pair, which extracts images from the model's frames."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Protocol

import numpy as np
from pydantic import AfterValidator, Field

from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels
from stegacli.nerv.shape import VideoShape
from stegacli.schemes.attachments.image_names import assign_output_names, validate_image_name
from stegacli.schemes.model.layout import MAX_TILE_COUNT, ImageTile

# Below this PSNR, an extracted image does not count as the image that was hidden.
MIN_MATCH_PSNR_DB = 22

# The index of a frame in the model, and each tile that it carries with the tile's pixels.
FrameTiles = tuple[int, list[tuple[ImageTile, Pixels]]]


class HiddenImageMetadata(container.HeaderRecord, frozen=True):
    name: Annotated[str, Field(max_length=4096), AfterValidator(validate_image_name)]
    size: tuple[Annotated[int, Field(ge=1)], Annotated[int, Field(ge=1)]]
    # The digests of the original's file and of its pixels. A version 1 decoder has none.
    digests: Annotated[tuple[Annotated[str, Field(max_length=24)], ...], Field(max_length=2)] = ()


class UnetShape(container.HeaderRecord, frozen=True):
    widths: Annotated[tuple[Annotated[int, Field(ge=1, le=1024)], ...], Field(min_length=1, max_length=6)]
    planes: Annotated[int, Field(ge=3, le=4)]
    attention: bool


class DecoderPart(container.HeaderRecord, frozen=True):
    """The header entry of one embedding. It uses StegaNeRV if `unet` is set, and analog JSCC otherwise."""

    pictures: Annotated[tuple[HiddenImageMetadata, ...], Field(min_length=1, max_length=MAX_TILE_COUNT)]
    unet: UnetShape | None = None


class HiddenImageExtractor(Protocol):
    """Extracts the images of one embedding. The `image_index` of its tiles refers to `part.pictures`."""

    part: DecoderPart

    @property
    def tiles(self) -> Sequence[ImageTile]: ...

    def extract_tiles(self, frame: Pixels) -> FrameTiles | None:
        """Return the index and tiles of `frame`, or None if it is damaged or not from this embedding."""

    def to_tensors(self) -> container.Tensors:
        """Return the tensors that the decoder file stores for this extractor."""


@dataclass(frozen=True)
class HiddenImageDecoder:
    """The extractors of all embeddings in a model. Image indices run consecutively through `extractors`."""

    shape: VideoShape
    extractors: Sequence[HiddenImageExtractor]
    attachment_secret: bytes | None = field(default=None, repr=False)

    @cached_property
    def images(self) -> list[HiddenImageMetadata]:
        return [image for extractor in self.extractors for image in extractor.part.pictures]

    @cached_property
    def tiles(self) -> list[ImageTile]:
        tiles = []
        for extractor, image_offset in self._iterate_extractors():
            tiles += [_offset_image_index(tile, image_offset) for tile in extractor.tiles]
        return tiles

    def get_output_names(self, reserved_names: Iterable[str] = ()) -> list[str]:
        """Return the output name of each image. None of them conflicts with `reserved_names`."""
        return assign_output_names([image.name for image in self.images], reserved_names)

    def extract_tiles(self, frame: Pixels) -> FrameTiles | None:
        """Return the index and tiles of `frame`, or None if no extractor recognizes it."""
        height, width = frame.shape[:2]
        if (width, height) != self.shape.size:
            return None
        frame_index = None
        tiles = []
        for extractor, image_offset in self._iterate_extractors():
            frame_tiles = extractor.extract_tiles(frame)
            if frame_tiles is None:
                continue
            frame_index, extracted_tiles = frame_tiles
            for tile, pixels in extracted_tiles:
                tiles.append((_offset_image_index(tile, image_offset), pixels))
        if frame_index is None:
            return None
        return frame_index, tiles

    def _iterate_extractors(self) -> Iterator[tuple[HiddenImageExtractor, int]]:
        """Yield each extractor with the index of its first image in `images`."""
        image_offset = 0
        for extractor in self.extractors:
            yield extractor, image_offset
            image_offset += len(extractor.part.pictures)


def _offset_image_index(tile: ImageTile, image_offset: int) -> ImageTile:
    return replace(tile, image_index=image_offset + tile.image_index)


def get_default_decoder_path(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.name.removesuffix('.safetensors')}.decoder.safetensors")


def find_decoder_file(carrier: Input) -> Input | None:
    """Return the decoder next to `carrier`, or next to the model that `carrier` was rendered from."""
    carrier_path = carrier.path.absolute()
    if carrier.spool is not None or not carrier_path.name:
        return None
    for model_path in (carrier_path, carrier_path.with_suffix("")):
        decoder_path = get_default_decoder_path(model_path)
        # Unlike Path.is_file, os.path.isfile does not raise for a name that is too long to exist.
        if os.path.isfile(decoder_path):  # noqa: PTH113
            return Input(decoder_path)
    return None


@dataclass
class ExtractedImages:
    # The complete images, by their index in the decoder.
    images: dict[int, Pixels] = field(default_factory=dict)
    # The position in the input of each recognized frame, by its index in the model.
    frame_positions: dict[int, int] = field(default_factory=dict)
    # For each image index, the model frame from which its first tile was extracted.
    first_frame_indices: dict[int, int] = field(default_factory=dict)


class ImageAssembler:
    """Assembles the images of `decoder` from its model's frames, which may come in any order."""

    def __init__(self, decoder: HiddenImageDecoder) -> None:
        self.extracted = ExtractedImages()
        self._decoder = decoder
        self._position = -1
        self._partial_images: dict[int, Pixels] = {}
        self._seen_tiles: set[ImageTile] = set()
        self._missing_tile_counts = Counter(tile.image_index for tile in decoder.tiles)

    @property
    def is_complete(self) -> bool:
        return len(self.extracted.images) == len(self._missing_tile_counts)

    def add_frame(self, frame: Pixels) -> None:
        self._position += 1
        frame_tiles = self._decoder.extract_tiles(frame)
        if frame_tiles is None:
            return
        frame_index, tiles = frame_tiles
        self.extracted.frame_positions.setdefault(frame_index, self._position)
        for tile, pixels in tiles:
            if tile not in self._seen_tiles:
                self._add_tile(tile, pixels, frame_index)

    def _add_tile(self, tile: ImageTile, pixels: Pixels, frame_index: int) -> None:
        self._seen_tiles.add(tile)
        image_index = tile.image_index
        if image_index not in self._partial_images:
            self.extracted.first_frame_indices[image_index] = frame_index
            width, height = self._decoder.images[image_index].size
            self._partial_images[image_index] = np.zeros((height, width, pixels.shape[2]), np.uint8)
        self._partial_images[image_index][tile.region] = pixels
        self._missing_tile_counts[image_index] -= 1
        if self._missing_tile_counts[image_index] == 0:
            self.extracted.images[image_index] = self._partial_images.pop(image_index)


def extract_images(frames: Iterable[Pixels], decoder: HiddenImageDecoder) -> ExtractedImages:
    """Assemble the hidden images from `frames`. Stop once every image is complete."""
    assembler = ImageAssembler(decoder)
    for frame in frames:
        assembler.add_frame(frame)
        if assembler.is_complete:
            break
    return assembler.extracted
