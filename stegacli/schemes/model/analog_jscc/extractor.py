"""Extraction of images from their analog codes in the detail layer."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, Size
from stegacli.nerv import detail
from stegacli.nerv.shape import VideoShape, count_detail_blocks
from stegacli.schemes.model.analog_jscc.channel import AnalogChannel
from stegacli.schemes.model.analog_jscc.spectrum import BAND_COUNT, PLANE_COUNT, TileCodec
from stegacli.schemes.model.decoder import DecoderPart, FrameTiles
from stegacli.schemes.model.layout import (
    MAX_EMBEDDING_DEPTH,
    MAX_LAYER_VALUES,
    MAX_TILE_COUNT,
    MAX_TILE_SIDE,
    MIN_VALUES_PER_PIXEL,
    PILOT_COUNT,
    ImageTile,
    TileLayout,
)
from stegacli.training.devices import use_full_precision
from stegacli.training.weights import load_network, serialize_weights

# Alpha values this close to 0 or 255 snap to it, so that transparent and opaque pixels stay exact.
ALPHA_SNAP_LEVELS = 5
SECRET_BYTES = 32
TILE_FIELD_COUNT = 6
# An upper bound on the part of a decoder file's header that does not describe its images.
HEADER_OVERHEAD_BYTES = 3000


class TileDenoiser(nn.Module):
    """Removes noise from a tile's linear reconstruction, and predicts its truncated frequencies."""

    BLOCK_SIDE = 4
    HIDDEN_CHANNELS = 48

    def __init__(self) -> None:
        super().__init__()
        block_channels = 3 * self.BLOCK_SIDE**2
        # The output layer starts at zero, so the untrained denoiser is the identity.
        output_layer = nn.Conv2d(self.HIDDEN_CHANNELS, block_channels, 3, padding=1)
        for parameter in output_layer.parameters():
            nn.init.zeros_(parameter)
        self.layers = nn.Sequential(
            nn.Conv2d(block_channels, self.HIDDEN_CHANNELS, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(self.HIDDEN_CHANNELS, self.HIDDEN_CHANNELS, 3, padding=1),
            nn.GELU(),
            output_layer,
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, tile: Tensor) -> Tensor:
        """Denoise a (planes, height, width) `tile`, in levels relative to 128. Alpha is unchanged."""
        _, height, width = tile.shape
        padding = (0, -width % self.BLOCK_SIDE, 0, -height % self.BLOCK_SIDE)
        padded_rgb = functional.pad(tile[None, :3], padding, "replicate")
        blocks = functional.pixel_unshuffle(padded_rgb, self.BLOCK_SIDE).unflatten(1, (3, -1))
        # A block's mean would dominate its texture, so most of the mean is subtracted.
        texture = (blocks - 0.9 * blocks.mean(2, keepdim=True)).flatten(1, 2) / 32
        correction = self.layers(texture.contiguous(memory_format=torch.channels_last)).float()
        correction = 2 * functional.pixel_shuffle(correction, self.BLOCK_SIDE)[0, :, :height, :width]
        return torch.cat([tile[:3] + correction, tile[3:]])


@dataclass
class AnalogJsccExtractor:
    shape: VideoShape
    part: DecoderPart
    secret: bytes
    # The shape is (depth, detail.SAMPLES_PER_BLOCK).
    patterns: Tensor
    tiles: Sequence[ImageTile]
    # The codec of each of `tiles`.
    codecs: Sequence[TileCodec]
    denoiser: TileDenoiser

    @property
    def values_per_frame(self) -> int:
        return count_detail_blocks(self.shape.size) * len(self.patterns)

    @cached_property
    def channel(self) -> AnalogChannel:
        return AnalogChannel(self.secret, self.shape.frames, self.values_per_frame)

    @cached_property
    def tile_indices_by_frame(self) -> dict[int, list[int]]:
        return group_tiles_by_frame(self.tiles)

    def extract_tiles(self, frame: Pixels) -> FrameTiles | None:
        projections = detail.project_blocks(torch.tensor(frame, device=self.patterns.device), self.patterns)
        demodulated = self.channel.demodulate_code(projections.flatten().cpu().numpy())
        if demodulated is None:
            return None
        frame_index, frame_code = demodulated
        tiles = []
        code_offset = 0
        for tile_index in self.tile_indices_by_frame.get(frame_index, []):
            codec = self.codecs[tile_index]
            tile_code = frame_code[code_offset : code_offset + codec.code_length]
            tiles.append((self.tiles[tile_index], self._decode_pixels(codec, tile_code)))
            code_offset += codec.code_length
        return frame_index, tiles

    def _decode_pixels(self, codec: TileCodec, tile_code: FloatArray) -> Pixels:
        with use_full_precision():
            planes = self.denoiser(codec.decode_tile(torch.tensor(tile_code).to(self.patterns.device)))
        pixels = detail.round_to_8_bits(planes + 128).byte().permute(1, 2, 0).cpu().numpy()
        alpha = pixels[..., 3:]
        alpha[alpha < ALPHA_SNAP_LEVELS] = 0
        alpha[alpha > 255 - ALPHA_SNAP_LEVELS] = 255
        return pixels

    def to_tensors(self) -> container.Tensors:
        return serialize_weights(self.denoiser) | {
            "secret": np.frombuffer(self.secret, np.uint8),
            "patterns": self.patterns.half().cpu().numpy(),
            "tiles.places": np.array([astuple(tile) for tile in self.tiles], np.int32),
            "tiles.counts": np.array([codec.coefficient_counts for codec in self.codecs], np.int32),
            "tiles.gains": np.stack([codec.gains for codec in self.codecs]),
        }


def group_tiles_by_frame(tiles: Sequence[ImageTile]) -> dict[int, list[int]]:
    """Return the tile indices of each frame that has tiles, in the order in which their codes are joined."""
    tile_indices_by_frame = defaultdict(list)
    for tile_index, tile in enumerate(tiles):
        tile_indices_by_frame[tile.frame_index].append(tile_index)
    return dict(tile_indices_by_frame)


def estimate_max_decoder_bytes(part: DecoderPart, layout: TileLayout) -> int:
    """Return an upper bound on the size of the decoder file, which is known before training."""
    denoiser_weight_count = sum(weight.numel() for weight in TileDenoiser().parameters())
    float16_count = denoiser_weight_count + layout.depth * detail.SAMPLES_PER_BLOCK
    # A tile has int32 fields and coefficient counts, and one byte for each gain.
    bytes_per_tile = 4 * (TILE_FIELD_COUNT + PLANE_COUNT) + PLANE_COUNT * BAND_COUNT
    # The header is stored as a JSON string inside JSON, so it is escaped twice.
    part_bytes = len(json.dumps(part.model_dump_json(), ensure_ascii=False).encode())
    return HEADER_OVERHEAD_BYTES + part_bytes + 2 * float16_count + len(layout.tiles) * bytes_per_tile


def load_analog_jscc_extractor(
    source: Input, shape: VideoShape, part: DecoderPart, tensors: container.Tensors, device: torch.device
) -> AnalogJsccExtractor:
    """Validate the `tensors` of one `part` of the decoder file `source`, and return its extractor."""
    tile_count = min(MAX_TILE_COUNT, tensors.get("tiles.counts", np.empty(0)).size // PLANE_COUNT)
    expected_shapes: container.TensorShapes = {
        "secret": (SECRET_BYTES,),
        "patterns": (None, detail.SAMPLES_PER_BLOCK),
        "tiles.places": (tile_count, TILE_FIELD_COUNT),
        "tiles.counts": (tile_count, PLANE_COUNT),
        "tiles.gains": (tile_count, PLANE_COUNT, BAND_COUNT),
    }
    denoiser = load_network(source, TileDenoiser, tensors, expected_shapes, device)
    gains_dtype = tensors["tiles.gains"].dtype
    if gains_dtype != np.uint8:
        raise container.create_damage_error(source, f"tensor tiles.gains is {gains_dtype}; expected uint8")
    if (np.abs(tensors["patterns"].astype(float)) > 1).any():
        raise container.create_damage_error(source, "tensor patterns has values outside the range -1 to 1")

    tiles = [ImageTile(*map(int, fields)) for fields in tensors["tiles.places"]]
    codecs = [
        TileCodec(tile.height, tile.width, tuple(map(int, counts)), gains)
        for tile, counts, gains in zip(tiles, tensors["tiles.counts"], tensors["tiles.gains"], strict=True)
    ]
    patterns = torch.tensor(tensors["patterns"]).float().to(device)
    secret = tensors["secret"].tobytes()
    extractor = AnalogJsccExtractor(shape, part, secret, patterns, tiles, codecs, denoiser)
    if not (_has_valid_tiles(extractor) and _has_valid_capacity(extractor)):
        raise container.create_damage_error(source, "its tiles do not match its images and frames")
    return extractor


def _has_valid_tiles(extractor: AnalogJsccExtractor) -> bool:
    """Return whether every tile is within bounds, and the tiles of each image add up to its area."""
    image_sizes = [image.size for image in extractor.part.pictures]
    uncovered_areas = [width * height for width, height in image_sizes]
    has_alpha_by_image: dict[int, bool] = {}
    for tile, codec in zip(extractor.tiles, extractor.codecs, strict=True):
        if not 0 <= tile.image_index < len(image_sizes):
            return False
        if not 0 <= tile.frame_index < extractor.shape.frames:
            return False
        if not _is_tile_within_bounds(tile, image_sizes[tile.image_index]):
            return False
        if not all(0 <= count <= tile.area for count in codec.coefficient_counts):
            return False
        # All tiles of an image must have the same number of planes.
        if has_alpha_by_image.setdefault(tile.image_index, codec.has_alpha) != codec.has_alpha:
            return False
        uncovered_areas[tile.image_index] -= tile.area
    return not any(uncovered_areas)


def _is_tile_within_bounds(tile: ImageTile, image_size: Size) -> bool:
    image_width, image_height = image_size
    return (
        0 < tile.width <= MAX_TILE_SIDE
        and 0 < tile.height <= MAX_TILE_SIDE
        and 0 <= tile.x <= image_width - tile.width
        and 0 <= tile.y <= image_height - tile.height
    )


def _has_valid_capacity(extractor: AnalogJsccExtractor) -> bool:
    """Return whether the layer is within the embedder's limits, and every frame's codes fit in it."""
    code_capacity = extractor.values_per_frame - PILOT_COUNT
    if code_capacity < 1 or len(extractor.patterns) > MAX_EMBEDDING_DEPTH:
        return False
    pixel_count = sum(image.size[0] * image.size[1] for image in extractor.part.pictures)
    if pixel_count > MAX_LAYER_VALUES / MIN_VALUES_PER_PIXEL:
        return False
    for tile_indices in extractor.tile_indices_by_frame.values():
        if sum(extractor.codecs[tile_index].code_length for tile_index in tile_indices) > code_capacity:
            return False
    return True
