"""The video suite's rate-distortion comparison of fitted models with x264 and x265."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from stegacli.api.fit import fit
from stegacli.benchmark.context import BenchmarkClip, BenchmarkContext
from stegacli.benchmark.tables import Chart, Row, Table
from stegacli.files.inputs import Input
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.reader import open_video
from stegacli.media.video.writer import MP4, write_video
from stegacli.metrics import psnr
from stegacli.nerv.model import load_model
from stegacli.progress import NO_PROGRESS

# The FFmpeg encoder of each codec, and its options.
CODECS = {"x264": ("libx264", {}), "x265": ("libx265", {"x265-params": "log-level=none"})}
CRF_VALUES = (18, 24, 30)


def measure_rate_distortion(context: BenchmarkContext, clip: BenchmarkClip, clean_model_path: Path) -> Table:
    """Compare a new compact model of `clip`, the float16 model at `clean_model_path`, and each codec."""
    compact_model_path = context.allocate_path(".safetensors")
    fit(
        clip.path,
        compact_model_path,
        settings=context.make_settings(),
        precision="compact",
        progress=context.make_progress("Compact fit"),
    )
    rows = []
    for model_path in (compact_model_path, clean_model_path):
        model = load_model(Input(model_path), context.device)
        video_bytes = model_path.stat().st_size - len(model.playback.audio)
        rows.append(_make_row(clip, "stegacli", video_bytes, model.psnr))
    for codec_name in CODECS:
        for crf in context.progress.track(codec_name, CRF_VALUES, len(CRF_VALUES)):
            rows.append(_measure_codec(clip, codec_name, crf, context.allocate_path(".mp4")))
    return Table(
        "video-rates",
        "Quality against size",
        "A compact model and that fit, beside each codec's defaults at 4:2:0. PSNR is of RGB, without audio.",
        rows,
        Chart(series=("codec",), values=("psnr",), x="bits_a_pixel", logarithmic=("bits_a_pixel",)),
    )


def _measure_codec(clip: BenchmarkClip, codec_name: str, crf: int, output_path: Path) -> Row:
    encoder, options = CODECS[codec_name]
    encoding = replace(MP4, codec=encoder, codec_options=options | {"crf": str(crf)})
    playback = PlaybackMetadata.from_constant_rate(clip.frame_count)
    write_video(output_path, encoding, clip.video.read_frames(), clip.size, playback)
    decoded_frames = open_video(Input(output_path), NO_PROGRESS).read_frames()
    frame_pairs = zip(decoded_frames, clip.video.read_frames(), strict=True)
    mean_psnr_db = fmean(psnr(decoded, original) for decoded, original in frame_pairs)
    return _make_row(clip, codec_name, output_path.stat().st_size, mean_psnr_db)


def _make_row(clip: BenchmarkClip, codec_name: str, byte_count: int, psnr_db: float) -> Row:
    width, height = clip.size
    pixel_count = clip.frame_count * width * height
    return {"codec": codec_name, "bits_a_pixel": 8 * byte_count / pixel_count, "psnr": psnr_db}
