"""Conversion between the pixel formats of codecs and 8-bit RGB or `YuvFrame`, as a player performs it."""

import av.filter
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter

from stegacli.media.image.image_io import Pixels
from stegacli.media.video.filters import create_filter_graph
from stegacli.media.video.planes import Frame, Uint8Plane, YuvFrame, get_frame_size

# ITU-T H.273 codes.
RESERVED = 0
BT709 = 1
UNSPECIFIED = 2
BT2020 = 9
# FFmpeg cannot convert these matrices. Players substitute the standard matrix of their primaries.
CONSTANT_LUMINANCE_MATRIX = 10
CHROMATICITY_DERIVED_MATRICES = (12, 13)
# FFmpeg cannot convert these either, and they have no substitute.
UNSUPPORTED_MATRICES = {8: "YCgCo", 11: "Y'D'zD'x", 14: "ICtCp", 15: "IPT-C2", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

YUV420_FORMAT = "yuv420p"
YUV444_FORMAT = "yuv444p"
MIN_HD_WIDTH = 1280
MAX_SD_HEIGHT = 576
# Without these flags, the conversion darkens the frame by half a level.
ACCURATE_INTERPOLATION = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
TONE_MAPPING_FILTER = ("scale", "out_transfer=bt709:out_primaries=bt709:intent=perceptual")


class ColorConverter:
    """Converts frames, and caches FFmpeg's conversion tables between calls."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._tone_mapping_graphs: dict[tuple[int, int, str], av.filter.Graph] = {}

    def convert_to_rgb(self, frame: av.VideoFrame) -> Pixels:
        """Return `frame` as RGB, or as RGBA if it has alpha."""
        pixel_format = _get_rgb_format(frame)
        rgb_frame = self._reformatter.reformat(
            self._prepare_for_display(frame), format=pixel_format, interpolation=ACCURATE_INTERPOLATION
        )
        return np.asarray(rgb_frame.to_ndarray(), np.uint8)

    def convert_to_yuv(self, frame: av.VideoFrame) -> YuvFrame:
        """Return `frame` as 4:2:0 if it already has that subsampling and even sides, otherwise as 4:4:4."""
        has_odd_side = frame.width % 2 or frame.height % 2
        pixel_format = YUV420_FORMAT if "420" in frame.format.name and not has_odd_side else YUV444_FORMAT
        return YuvFrame(*_view_planes(self._reformat_frame(self._prepare_for_display(frame), pixel_format)))

    def ensure_yuv(self, frame: Frame) -> YuvFrame:
        """Return a `YuvFrame` unchanged. Convert RGB to 4:2:0, or to 4:4:4 if it has an odd side."""
        if isinstance(frame, YuvFrame):
            return frame
        has_odd_side = any(side % 2 for side in get_frame_size(frame))
        pixel_format = YUV444_FORMAT if has_odd_side else YUV420_FORMAT
        return YuvFrame(*_view_planes(self.convert_to_av_frame(frame, pixel_format)))

    def convert_to_av_frame(self, frame: Frame, pixel_format: str) -> av.VideoFrame:
        """Return `frame` in `pixel_format`, for an encoder. YUV formats are limited-range BT.709."""
        if isinstance(frame, YuvFrame):
            av_frame = _copy_to_av_frame(frame)
        else:
            av_frame = av.VideoFrame.from_ndarray(frame, format="rgba" if frame.shape[2] == 4 else "rgb24")
        return self._reformat_frame(av_frame, pixel_format)

    def _prepare_for_display(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Tone-map an HDR `frame`, and tag `frame` with the color matrix that a player would use."""
        if frame.colorspace in (CONSTANT_LUMINANCE_MATRIX, *CHROMATICITY_DERIVED_MATRICES):
            is_bt2020 = frame.colorspace == CONSTANT_LUMINANCE_MATRIX or frame.color_primaries == BT2020
            frame.colorspace = BT2020 if is_bt2020 else BT709
        if frame.color_trc in HDR_TRANSFERS and not frame.format.is_rgb:
            frame = self._apply_tone_mapping(frame)
        is_hd = frame.width >= MIN_HD_WIDTH or frame.height > MAX_SD_HEIGHT
        if frame.colorspace == UNSPECIFIED and is_hd:
            frame.colorspace = BT709  # Players assume BT.709 for HD, but FFmpeg would assume BT.601.
        return frame

    def _reformat_frame(self, frame: av.VideoFrame, pixel_format: str) -> av.VideoFrame:
        if av.VideoFormat(pixel_format).is_rgb:
            return self._reformatter.reformat(frame, format=pixel_format)
        return self._reformatter.reformat(
            frame,
            format=pixel_format,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=ACCURATE_INTERPOLATION,
        )

    def _apply_tone_mapping(self, frame: av.VideoFrame) -> av.VideoFrame:
        graph_key = frame.width, frame.height, frame.format.name
        if graph_key not in self._tone_mapping_graphs:
            format_filter = ("format", _get_rgb_format(frame))
            self._tone_mapping_graphs[graph_key] = create_filter_graph(
                frame, TONE_MAPPING_FILTER, format_filter
            )
        graph = self._tone_mapping_graphs[graph_key]
        graph.vpush(frame)
        return graph.vpull()


def has_alpha(frame: av.VideoFrame) -> bool:
    """Return whether the pixel format of `frame` can contain alpha, which any palette can."""
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def get_color_tags(frame: av.VideoFrame) -> tuple[int, int]:
    """Return the H.273 codes of the primaries and the transfer function of `frame` after conversion."""
    if frame.color_trc in HDR_TRANSFERS:
        return BT709, BT709
    return _resolve_color_code(frame.color_primaries), _resolve_color_code(frame.color_trc)


def _resolve_color_code(code: int) -> int:
    return BT709 if code in (RESERVED, UNSPECIFIED) else int(code)


def _get_rgb_format(frame: av.VideoFrame) -> str:
    return "rgba" if has_alpha(frame) else "rgb24"


def _copy_to_av_frame(frame: YuvFrame) -> av.VideoFrame:
    pixel_format = YUV444_FORMAT if frame.cr.size == frame.luma.size else YUV420_FORMAT
    av_frame = av.VideoFrame(*get_frame_size(frame), pixel_format)
    av_frame.colorspace = BT709
    av_frame.color_range = ColorRange.MPEG
    for plane, samples in zip(_view_planes(av_frame), (frame.luma, frame.cb, frame.cr), strict=True):
        plane[:] = samples
    return av_frame


def _view_planes(frame: av.VideoFrame) -> list[Uint8Plane]:
    """Return a view of each plane of an 8-bit `frame`, without its row padding."""
    views = []
    for plane in frame.planes:
        padded_rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, plane.line_size)
        views.append(padded_rows[:, : plane.width])
    return views
