"""Opening of media containers, restricted so that a file cannot direct FFmpeg to another file or URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import av.filter
from av.container import InputContainer

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.unsupported import reject_unsupported_format

ALLOWED_DEMUXERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,ogg,nut,ivf,gif,apng,yuv4mpegpipe,h264,hevc,mpegvideo,dv"
)


@contextmanager
def open_container(source: Input) -> Iterator[InputContainer]:
    reject_unsupported_format(source)
    options = {"format_whitelist": ALLOWED_DEMUXERS, "protocol_whitelist": "none"}
    with source.open() as file:
        try:
            container = av.open(file, "r", container_options=options)
        except (av.FFmpegError, OSError) as error:
            is_mp4 = source.read_prefix(8)[4:] == b"ftyp"
            if is_mp4:
                raise create_corruption_error(source, "its index is missing") from error
            raise InputError(
                f"{source}: is not a video", "Supported formats include MP4, MOV, MKV, WebM, AVI and GIF."
            ) from error
        with container:
            yield container


def create_corruption_error(source: Input, reason: str) -> InputError:
    return InputError(f"{source}: is cut off or damaged: {reason}", "Copy or download it again.")


def convert_to_fraction(rational: Any) -> Fraction:
    """Convert a PyAV `rational` to a `Fraction`. An unset value gives 0."""
    return Fraction(rational.numerator, rational.denominator) if rational else Fraction(0)


def drain_filter_graph(graph: av.filter.Graph) -> Iterator[Any]:
    """Yield the frames that `graph` can output without more input."""
    while True:
        try:
            yield graph.pull()
        except (av.BlockingIOError, av.EOFError):
            return
