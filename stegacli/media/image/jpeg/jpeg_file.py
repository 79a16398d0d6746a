"""The coefficients of a JPEG, with the structure needed to re-encode them as the original encoder did."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stegacli.files.inputs import Input
from stegacli.media.image.chunks import APP0, SEGMENT_HEADER_BYTES, SOS_MARKER, encode_jpeg_segment
from stegacli.media.image.gain_maps import GainMap
from stegacli.media.image.image_io import AXIS_SWAPPING_ORIENTATIONS, Size, open_image, read_orientation
from stegacli.media.image.jpeg.huffman import HuffmanTable, parse_huffman_tables
from stegacli.media.image.jpeg.libjpeg import decode_coefficients
from stegacli.media.image.jpeg.scans import CoefficientBlocks, JpegScan, ScanComponent, ScanEncoder

JpegSegment = tuple[int, bytes]  # marker and content

SOI_BYTES = b"\xff\xd8"  # start of image
EOI_BYTES = b"\xff\xd9"  # end of image
PROGRESSIVE_SOF_MARKER = 0xC2
SOF_MARKERS = (0xC0, 0xC1, PROGRESSIVE_SOF_MARKER)  # start of frame: baseline, extended and progressive
DHT_MARKER = 0xC4  # define Huffman tables
DQT_MARKER = 0xDB  # define quantization tables
DRI_MARKER = 0xDD  # define restart interval
ADOBE_MARKER = 0xEE
CODING_MARKERS = (*SOF_MARKERS, DHT_MARKER, DQT_MARKER, DRI_MARKER, SOS_MARKER)
# Any marker, excluding stuffed zeros, restart markers and fill bytes.
MARKER_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
MAX_COEFFICIENT_MAGNITUDE = 1023

# The per-component fields of a frame header.
COMPONENT_ID_FIELDS = slice(6, None, 3)
SAMPLING_FACTOR_FIELDS = slice(7, None, 3)  # x in the high four bits, y in the low four


class _PreparedScan(NamedTuple):
    encoder: ScanEncoder
    dht_indexes: dict[int, int]  # by table ID, the index of the DHT segment that is in effect for the scan


@dataclass(frozen=True)
class JpegFile:
    planes: tuple[CoefficientBlocks, ...]  # Y, or Y, Cb and Cr, or R, G and B
    quantization_tables: tuple[NDArray[np.float32], ...]  # 64 steps for each plane
    size: Size  # as stored, before the orientation is applied
    orientation: int
    segments: tuple[JpegSegment, ...]
    gain_map: GainMap | None = None

    @property
    def is_rgb(self) -> bool:
        """Whether the planes are R, G and B.

        As in libjpeg, JFIF implies YCbCr. Otherwise the last Adobe segment decides, then the component IDs.
        """
        has_jfif = any(marker == APP0 and content.startswith(b"JFIF\0") for marker, content in self.segments)
        if len(self.planes) != 3 or has_jfif:
            return False
        for marker, content in reversed(self.segments):
            if marker == ADOBE_MARKER and content.startswith(b"Adobe") and len(content) >= 12:
                color_transform = content[11]
                return color_transform == 0
        return _get_frame_header(self.segments)[COMPONENT_ID_FIELDS] == b"RGB"

    def replace_luma(self, blocks: CoefficientBlocks) -> "JpegFile":
        """Return a copy whose first plane is `blocks`."""
        return replace(self, planes=(blocks, *self.planes[1:]))

    def undo_orientation(self, upright_samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return a view of `upright_samples` in the orientation in which the file stores its pixels."""
        y_step = -1 if self.orientation in (3, 4, 7, 8) else 1
        x_step = -1 if self.orientation in (2, 3, 6, 7) else 1
        samples = upright_samples[::y_step, ::x_step]
        return samples.swapaxes(0, 1) if self.orientation in AXIS_SWAPPING_ORIENTATIONS else samples

    def encode(self) -> bytes:
        """Encode the coefficients with the original segments, scans and restart intervals."""
        scans = self._prepare_scans()
        tables_by_segment = self._adapt_huffman_tables(scans)
        parts = [SOI_BYTES]
        for segment_index, (marker, content) in enumerate(self.segments):
            if marker == DHT_MARKER:
                content = b"".join(map(bytes, tables_by_segment[segment_index]))
            parts.append(encode_jpeg_segment(marker, content))
            if marker == SOS_MARKER:
                scan = scans[segment_index]
                tables = [
                    _find_table(tables_by_segment[dht_index], table_id)
                    for table_id, dht_index in scan.dht_indexes.items()
                ]
                parts.append(scan.encoder.encode(tables))
        data = b"".join([*parts, EOI_BYTES])
        return self.gain_map.append_to_jpeg(data) if self.gain_map else data

    def _prepare_scans(self) -> dict[int, _PreparedScan]:
        """Convert the coefficients of each scan to symbols. The keys are the indexes of the SOS segments."""
        scans = {}
        dht_indexes: dict[int, int] = {}
        restart_interval = 0
        for segment_index, (marker, content) in enumerate(self.segments):
            if marker == DHT_MARKER:
                for table in parse_huffman_tables(content):
                    dht_indexes[table.table_id] = segment_index
            elif marker == DRI_MARKER:
                restart_interval = int.from_bytes(content)
            elif marker == SOS_MARKER:
                encoder = ScanEncoder(self._parse_scan_header(content, restart_interval))
                scans[segment_index] = _PreparedScan(encoder, dict(dht_indexes))
        return scans

    def _adapt_huffman_tables(self, scans: dict[int, _PreparedScan]) -> dict[int, list[HuffmanTable]]:
        """Return the tables of each DHT segment, by segment index, adapted to the `scans` that use them."""
        frequencies: defaultdict[tuple[int, int], NDArray[np.int64]]  # by segment index and table ID
        frequencies = defaultdict(lambda: np.zeros(256, np.int64))
        for scan in scans.values():
            symbol_counts = scan.encoder.count_symbols()
            for table_id, dht_index in scan.dht_indexes.items():
                frequencies[dht_index, table_id] += symbol_counts[table_id]
        tables_by_segment = {}
        for segment_index, (marker, content) in enumerate(self.segments):
            if marker == DHT_MARKER:
                tables = list(parse_huffman_tables(content))
                tables_by_segment[segment_index] = [
                    _find_table(tables, table.table_id).adapt_to_frequencies(
                        frequencies[segment_index, table.table_id]
                    )
                    for table in tables
                ]
        return tables_by_segment

    def _parse_scan_header(self, header: bytes, restart_interval: int) -> JpegScan:
        frame_header = _get_frame_header(self.segments)
        sampling_factors = frame_header[SAMPLING_FACTOR_FIELDS]
        # Some encoders give all components the same ID, so each ID in the frame header is matched only once.
        unmatched_ids: list[int | None] = list(frame_header[COMPONENT_ID_FIELDS])
        components = []
        for component_id, table_selectors in zip(header[1:-3:2], header[2:-3:2], strict=True):
            plane_index = unmatched_ids.index(component_id)
            unmatched_ids[plane_index] = None
            x_sampling, y_sampling = divmod(sampling_factors[plane_index], 16)
            components.append(
                ScanComponent(self.planes[plane_index], y_sampling, x_sampling, table_selectors)
            )
        is_progressive = any(marker == PROGRESSIVE_SOF_MARKER for marker, _ in self.segments)
        # Some cameras leave these three fields empty in a sequential scan, where their values are fixed.
        spectral_start, spectral_end, approximation = header[-3:] if is_progressive else (0, 63, 0)
        previous_point_transform, point_transform = divmod(approximation, 16)
        return JpegScan(
            components,
            spectral_start,
            spectral_end,
            is_refinement=previous_point_transform > 0,
            point_transform=point_transform,
            restart_interval=restart_interval,
        )


def _find_table(tables: Sequence[HuffmanTable], table_id: int) -> HuffmanTable:
    """Return the table with `table_id`. If a segment defines an ID twice, the last definition applies."""
    return next(table for table in reversed(tables) if table.table_id == table_id)


def read_jpeg(source: Input) -> JpegFile | None:
    """Read the coefficients of `source`.

    Return None if it is not a JPEG, or is a rare variant: CMYK, arithmetic coding, or no Huffman tables.
    """
    if source.read_prefix(len(SOI_BYTES)) != SOI_BYTES:
        return None
    with open_image(source) as image:
        size = image.size
        orientation = read_orientation(image)
        has_supported_mode = image.mode in ("L", "RGB")
        # Decoding at the smallest scale is enough to raise an error for corrupt data.
        image.draft(None, (1, 1))
        image.load()
    segments_with_data = list(_split_segments(source.read_prefix(source.get_size())))
    segments = tuple(segment for segment, _ in segments_with_data)
    markers = {marker for marker, _ in segments}
    frame_header = _get_frame_header(segments)
    has_8_bit_precision = frame_header.startswith(b"\x08")
    if not (has_supported_mode and markers >= {DHT_MARKER, SOS_MARKER} and has_8_bit_precision):
        return None
    coding_data = (data for (marker, _), data in segments_with_data if marker in CODING_MARKERS)
    coefficients = decode_coefficients(
        b"".join([SOI_BYTES, *coding_data, EOI_BYTES]), _count_blocks(frame_header)
    )
    if coefficients is None:
        return None
    planes, quantization_tables = coefficients
    if not all(table.all() for table in quantization_tables):
        return None
    return JpegFile(tuple(planes), tuple(quantization_tables), size, orientation, segments)


def _count_blocks(frame_header: bytes) -> list[tuple[int, int]]:
    """Return the number of block rows and block columns of each component."""
    height = int.from_bytes(frame_header[1:3])
    width = int.from_bytes(frame_header[3:5])
    factors = [divmod(sampling, 16) for sampling in frame_header[SAMPLING_FACTOR_FIELDS]]
    max_x = max(x for x, _ in factors)
    max_y = max(y for _, y in factors)
    return [(math.ceil(height * y / (8 * max_y)), math.ceil(width * x / (8 * max_x))) for x, y in factors]


def _get_frame_header(segments: Sequence[JpegSegment]) -> bytes:
    return next((content for marker, content in segments if marker in SOF_MARKERS), b"")


def _split_segments(file_data: bytes) -> Iterator[tuple[JpegSegment, bytes]]:
    """Yield each segment with its raw bytes, which for a scan include the entropy-coded data."""
    match = MARKER_PATTERN.search(file_data, len(SOI_BYTES))
    while match and match[0] != EOI_BYTES:
        marker = match[0][1]
        segment_start = match.start()
        content_start = segment_start + SEGMENT_HEADER_BYTES
        length_field = int.from_bytes(file_data[content_start - 2 : content_start])
        content_end = content_start + max(0, length_field - 2)  # The length field counts itself.
        match = MARKER_PATTERN.search(file_data, content_end)
        segment_end = content_end
        if marker == SOS_MARKER:
            segment_end = match.start() if match else len(file_data)
        yield (marker, file_data[content_start:content_end]), file_data[segment_start:segment_end]
