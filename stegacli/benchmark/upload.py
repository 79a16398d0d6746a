"""The upload suite: embeds random bytes in an ordinary video, and transcodes it with the ffmpeg command."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stegacli.api.info import info
from stegacli.api.video_embed import video_embed
from stegacli.benchmark.context import BenchmarkContext, locate_sample_video
from stegacli.benchmark.tables import Row, Table
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.files.inputs import Input
from stegacli.media.video.reader import open_video
from stegacli.media.video.writer import DEFAULT_CRF, MP4
from stegacli.pipeline.extraction import extract_content
from stegacli.pipeline.inputs import open_carrier
from stegacli.pipeline.search_summary import find_files_failure
from stegacli.progress import NO_PROGRESS
from stegacli.schemes.detections import get_files
from stegacli.schemes.requests import DetectionContext

X264_AT_CRF = "-c:v libx264 -preset veryfast -crf"
# The FFmpeg arguments of each pass. The embedder's trial encodes cover only the first entry and, for a large
# video, the third.
TRANSCODINGS = {
    "x264 veryfast, CRF 28": [f"{X264_AT_CRF} 28"],
    "two thirds of the size, CRF 23": [f"-vf scale=trunc(iw/3)*2:-2 {X264_AT_CRF} 23"],
    "480 lines, 1.2 Mbit/s": ["-vf scale=-2:480 -c:v libx264 -preset veryfast -b:v 1200k"],
    "VP9, CRF 38": ["-c:v libvpx-vp9 -crf 38 -b:v 0 -cpu-used 5"],
    "H.265 veryfast, CRF 28": ["-c:v libx265 -preset veryfast -crf 28"],
    "15 frames a second, CRF 23": [f"-vf fps=15 {X264_AT_CRF} 23"],
    "30 frames a second, CRF 23": [f"-vf fps=30 {X264_AT_CRF} 23"],
    "the first tenth cut, CRF 23": [f"-ss {{tenth}} {X264_AT_CRF} 23"],
    "the last tenth cut, CRF 23": [f"-t {{nine_tenths}} {X264_AT_CRF} 23"],
    "CRF 23 twice": [f"{X264_AT_CRF} 23", f"{X264_AT_CRF} 23"],
    "half the size, CRF 28": [f"-vf scale=trunc(iw/4)*2:-2 {X264_AT_CRF} 28"],
}
# The encoder settings of `video_embed`, for an encode without a payload.
BASELINE_ARGUMENTS = (
    f"-c:v libx264 -preset {MP4.codec_options['preset']} -bf {MP4.codec_options['bf']} -crf {DEFAULT_CRF}"
)
FILENAME_OVERHEAD_BYTES = 16
SHORT_PAYLOAD_BYTES = 100


def run_suite(context: BenchmarkContext) -> Iterator[Table]:
    if not shutil.which("ffmpeg"):
        context.progress.note("The upload suite needs the ffmpeg command. Skipped.")
        return
    source = context.video or locate_sample_video()
    key = Key.new()
    video = open_video(source, NO_PROGRESS)
    duration_seconds = video.metadata.frame_count / video.frame_rate
    payload_cases = _list_payload_cases(source.path)

    start_time = time.monotonic()
    baseline_path = _transcode_video(context, source.path, [BASELINE_ARGUMENTS], duration_seconds)
    baseline_seconds = time.monotonic() - start_time

    embedding_rows: list[Row] = []
    transcoding_rows: dict[str, Row] = {name: {"treatment": name} for name in TRANSCODINGS}
    for case_name, (level, payload_bytes) in payload_cases.items():
        payload_path = context.allocate_path()
        payload_path.write_bytes(np.random.default_rng(0).bytes(payload_bytes))
        stego_path = context.allocate_path(".mp4")
        progress = context.make_progress(case_name)
        result = video_embed(
            source.path, stego_path, attach=payload_path, survive=level, key=key, progress=progress
        )
        start_time = time.monotonic()
        _describe_extraction(stego_path, key, payload_path)
        extraction_seconds = time.monotonic() - start_time
        embedding_rows.append(
            {
                "load": case_name,
                "bytes_a_second": payload_bytes / duration_seconds,
                "mark_psnr": result.mark_psnr,
                "size_to_plain": _measure_video_stream_bytes(context, stego_path)
                / baseline_path.stat().st_size,
                "writing_to_ffmpeg": result.seconds / baseline_seconds,
                "reading_to_real_time": extraction_seconds / duration_seconds,
            }
        )
        if level != "upload":
            continue
        for name, passes in TRANSCODINGS.items():
            progress.update(name, None)
            copy_path = _transcode_video(context, stego_path, passes, duration_seconds)
            transcoding_rows[name][case_name] = _describe_extraction(copy_path, key, payload_path)

    yield Table(
        "upload-written",
        "Files in an ordinary video",
        f"{source.path.name}, {duration_seconds:.1f} s. Plain is FFmpeg's encode with the same settings.",
        embedding_rows,
    )
    yield Table(
        "upload-copies",
        "What a copy gives",
        "Exact, or the share that the reader says arrived.",
        list(transcoding_rows.values()),
    )


def _list_payload_cases(video_path: Path) -> dict[str, tuple[str, int]]:
    """Return the --survive level and the payload size in bytes of each case that fits in the video."""
    capacity_bits = info(video_path).capacity_bits or {}
    capacity_bytes = {level: bits // 8 - FILENAME_OVERHEAD_BYTES for level, bits in capacity_bits.items()}
    cases = {f"{level}, full": (level, byte_count) for level, byte_count in capacity_bytes.items()}
    cases[f"upload, {SHORT_PAYLOAD_BYTES} bytes"] = (
        "upload",
        min(SHORT_PAYLOAD_BYTES, capacity_bytes["upload"]),
    )
    return {name: (level, byte_count) for name, (level, byte_count) in cases.items() if byte_count > 0}


def _transcode_video(
    context: BenchmarkContext, path: Path, passes: list[str], duration_seconds: float
) -> Path:
    """Run ffmpeg once for each of `passes`, and return the path of the last output, which may not exist."""
    for template in passes:
        arguments = template.format(tenth=duration_seconds / 10, nine_tenths=0.9 * duration_seconds).split()
        output_path = context.allocate_path(".mkv")
        command = ["ffmpeg", "-nostdin", "-i", f"file:{path}", "-an", *arguments, str(output_path)]
        subprocess.run(command, capture_output=True, check=False)  # Some FFmpeg builds lack an encoder.
        path = output_path
    return path


def _measure_video_stream_bytes(context: BenchmarkContext, path: Path) -> int:
    return _transcode_video(context, path, ["-c:v copy"], duration_seconds=0).stat().st_size


def _describe_extraction(video_path: Path, key: Key, payload_path: Path) -> str | None:
    """Return "exact", "wrong", "nothing" or the percentage received, or None if the transcoding failed."""
    if not video_path.exists() or video_path.stat().st_size == 0:
        return None
    detections = extract_content(
        open_carrier(Input(video_path), None, NO_PROGRESS), DetectionContext(Keyring(key))
    )
    if failure := find_files_failure(detections):
        return next(word for word in reversed(str(failure.error).split()) if word.endswith("%"))
    files = get_files(detections)
    if not files:
        return "nothing"
    return "exact" if files == {payload_path.name: payload_path.read_bytes()} else "wrong"
