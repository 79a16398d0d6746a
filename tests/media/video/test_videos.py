"""Reading and writing videos: colour, timing, orientation, audio and truncation."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from support import (
    compute_psnr,
    decode_audio,
    decode_frames,
    get_sample_video_path,
    make_panning_frames,
    make_video,
    read_frame_times,
)

from stegacli import InputError
from stegacli.files.inputs import Input
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import read_checked_frames
from stegacli.media.video.writer import ENCODINGS_BY_NAME, write_video
from stegacli.progress import NO_PROGRESS

FRAMES = make_panning_frames(64, 48, 6)
ANAMORPHIC_VIDEO_PATH = get_sample_video_path("carphone_pristine.mp4")
COLOR = (200, 40, 90)
parametrize_encodings = pytest.mark.parametrize("encoding_name", ["mp4", "mkv"])


def read_video(path):
    return list(read_checked_frames(open_video(Input.from_source(path), NO_PROGRESS)))


def transcode_video(path, encoding_name):
    """Read `path` and write it with `encoding_name`. Return the path of the copy."""
    video = open_video(Input.from_source(path), NO_PROGRESS)
    frames = list(read_checked_frames(video))
    copy_path = Path(f"copy.{encoding_name}")
    encoding = ENCODINGS_BY_NAME[encoding_name]
    write_video(copy_path, encoding, frames, video.metadata.size, video.get_playback())
    return str(copy_path)


def create_solid_frame(size):
    width, height = size
    return np.full((height, width, 3), COLOR, np.uint8)


def test_matroska_output_is_lossless():
    copy_path = transcode_video(make_video("in.mkv", FRAMES), "mkv")
    assert np.array_equal(decode_frames(copy_path), FRAMES)
    copy_path = transcode_video(ANAMORPHIC_VIDEO_PATH, "mkv")
    assert np.array_equal(decode_frames(copy_path), read_video(ANAMORPHIC_VIDEO_PATH))


@pytest.mark.parametrize("size", [(64, 48), (1280, 720), (63, 47)])
def test_mp4_output_preserves_colors(size):
    copy_path = transcode_video(make_video("in.mkv", [create_solid_frame(size)] * 2), "mp4")
    assert np.abs(read_video(copy_path)[0] - np.array(COLOR)).max() <= 1


@pytest.mark.parametrize(("size", "expected_color"), [((640, 480), COLOR), ((1280, 720), (212, 57, 89))])
def test_untagged_video_is_bt601_unless_it_is_hd(size, expected_color):
    path = make_video("in.y4m", [create_solid_frame(size)], "rawvideo", "yuv444p")
    assert np.abs(read_video(path)[0] - np.array(expected_color)).max() <= 2


@parametrize_encodings
def test_variable_frame_rate_is_preserved(encoding_name):
    timestamps_ms = [0, 33, 100, 110, 500, 540]
    copy_path = transcode_video(make_video("in.mkv", FRAMES, timestamps_ms=timestamps_ms), encoding_name)
    assert read_frame_times(copy_path) == pytest.approx(np.array(timestamps_ms) / 1000)


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(degrees, is_mirrored):
    def set_display_rotation(_, stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    make_video("in.mov", FRAMES, "png", "rgb24", prepare=set_display_rotation)
    expected_frame = np.rot90(FRAMES[0], degrees // 90)
    if is_mirrored:
        expected_frame = expected_frame[:, ::-1]
    assert np.array_equal(read_video("in.mov")[0], expected_frame)


@parametrize_encodings
def test_sample_aspect_ratio_is_preserved(encoding_name):
    with av.open(transcode_video(ANAMORPHIC_VIDEO_PATH, encoding_name)) as container:
        aspect_ratio = float(container.streams.video[0].sample_aspect_ratio)
    assert aspect_ratio == pytest.approx(Fraction(128, 117), abs=0.005)


@parametrize_encodings
def test_audio_is_copied_and_location_is_dropped(encoding_name):
    def add_location(output, _):
        output.metadata["location"] = "+48.8577+002.2950/"

    make_video("in.mp4", FRAMES, "libx264", "yuv420p", audio=["aac", "aac"], prepare=add_location)
    assert b"loci" in Path("in.mp4").read_bytes()
    copy_path = transcode_video("in.mp4", encoding_name)
    for track_index in (0, 1):
        expected_samples = decode_audio("in.mp4", track_index)[:, :11000]
        assert np.array_equal(decode_audio(copy_path, track_index)[:, :11000], expected_samples)
    with av.open(copy_path) as container:
        assert not any("location" in name.lower() for name in container.metadata)
    assert read_frame_times(copy_path)[0] == 0


@parametrize_encodings
@pytest.mark.parametrize("audio_codec", ["pcm_s16le", "pcm_u8", "libopus", "flac", "libmp3lame"])
def test_any_audio_codec_is_written_to_any_container(encoding_name, audio_codec):
    copy_path = transcode_video(make_video("in.mkv", FRAMES, audio=[audio_codec]), encoding_name)
    resampler = av.AudioResampler("flt")
    frames = []
    with av.open(copy_path) as container:
        for decoded_frame in container.decode(audio=0):
            frames.extend(resampler.resample(decoded_frame))
    samples = np.hstack([frame.to_ndarray() for frame in frames])
    assert samples[0, 2000:10000].std() == pytest.approx(0.3 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("kept_fraction", [0.3, 0.7])
@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_truncated_video_is_rejected(name, options, kept_fraction):
    frames = make_panning_frames(160, 120, 40)
    data = Path(make_video(name, frames, "mjpeg", "yuvj420p", container_options=options)).read_bytes()
    assert compute_psnr(read_video(name), frames) > 25
    Path(name).write_bytes(data[: int(kept_fraction * len(data))])
    with pytest.raises(InputError, match="cut off"):
        read_video(name)


def test_playlist_does_not_open_the_files_that_it_lists():
    make_video("real.mkv", FRAMES)
    Path("list.mp4").write_text("ffconcat version 1.0\nfile real.mkv\n")
    with pytest.raises(InputError, match="not a video"):
        read_video("list.mp4")
