"""The containers, tracks and tags that FFmpeg writes, both intact and damaged."""

from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support import (
    GOLDEN_DIRECTORY,
    NoteRecorder,
    assert_input_error,
    compute_psnr,
    decode_frames,
    make_panning_frames,
    make_video,
    read_frame_times,
)

import stegacli
from stegacli import InputError, Key, Settings
from stegacli.files.inputs import Input
from stegacli.media.video.reader import open_video
from stegacli.progress import NO_PROGRESS

KEY = Key(bytes(range(32)))
TINY_MODEL_SETTINGS = Settings(size=60_000, epochs=1)
FRAMES = make_panning_frames(128, 96, 12)
VIDEO_CODECS_BY_SUFFIX = {
    "ts": "libx264",
    "m2ts": "libx264",
    "mpg": "mpeg2video",
    "wmv": "wmv2",
    "avi": "mpeg4",
    "flv": "libx264",
    "mov": "libx264",
    "mkv": "libx264",
    "streamed.mkv": "libx264",
    "webm": "libvpx",
    "gif": "gif",
    "y4m": "rawvideo",
}
TS_PACKET_BYTES = 188
HDR_TRANSFER_CODES = (16, 18)
CREDITS = {"title": "東京", "copyright": "© José"}
SUBTITLE_CUES = [(40, 160, "First é"), (280, 120, "Second")]  # the start and the duration are in milliseconds


def write_copies(source, progress=NO_PROGRESS):
    """Yield the paths of a rendering and of a signed copy of `source`, in each output container."""
    stegacli.fit(source, settings=TINY_MODEL_SETTINGS, force=True, progress=progress)
    for suffix in ("mp4", "mkv"):
        yield stegacli.render("model.safetensors", f"rendered.{suffix}", force=True, progress=progress).output
        yield stegacli.sign(source, "a", f"signed.{suffix}", key=KEY, force=True, progress=progress).output


def measure_tone(path):
    """Return the start, the end and the audible duration of the test tone in `path`, in seconds."""
    resampler = av.AudioResampler("flt", "mono")
    frames = []
    with av.open(str(path)) as container:
        for decoded_frame in container.decode(audio=0):
            frames.extend(resampler.resample(decoded_frame))
    # A sine exceeds half of its amplitude for two thirds of the time.
    loud_sample_times = np.concatenate(
        [
            frame.time + np.flatnonzero(abs(frame.to_ndarray()[0]) > 0.15) / frame.sample_rate
            for frame in frames
        ]
    )
    duration = 1.5 * len(loud_sample_times) / frames[0].sample_rate
    return loud_sample_times[0], loud_sample_times[-1], duration


def read_video(path, progress=NO_PROGRESS, **options):
    return list(open_video(Input(Path(path)), progress, **options).read_frames())


def concatenate_files(input_paths, output_path):
    Path(output_path).write_bytes(b"".join(Path(path).read_bytes() for path in input_paths))


def set_codec_attribute(name, value, _output, stream):
    setattr(stream.codec_context, name, value)


def make_video_with_metadata():
    """Write a video with CREDITS, a location, two chapters and French SUBTITLE_CUES. Return its path."""
    srt_entries = [
        f"1\n00:00:00,{start_ms:03} --> 00:00:00,{start_ms + duration_ms}\n{text}\n\n"
        for start_ms, duration_ms, text in SUBTITLE_CUES
    ]
    Path("cues.srt").write_text("".join(srt_entries))
    time_base = Fraction(1, 1000)
    chapters = [
        {"id": 1, "start": 0, "end": 200, "time_base": time_base, "metadata": {"title": "One"}},
        {"id": 2, "start": 200, "end": 480, "time_base": time_base, "metadata": {"title": "Twö"}},
    ]
    with (
        av.open(make_video("plain.mkv", FRAMES)) as video_input,
        av.open("cues.srt") as subtitle_input,
        av.open("in.mkv", "w") as output,
    ):
        output.metadata.update(CREDITS | {"location": "+48.85+002.29/"})
        output.set_chapters(chapters)
        video_stream = output.add_stream_from_template(video_input.streams[0], opaque=True)
        subtitle_stream = output.add_stream_from_template(subtitle_input.streams[0], opaque=True)
        subtitle_stream.metadata["language"] = "fra"
        for container, stream in ((video_input, video_stream), (subtitle_input, subtitle_stream)):
            for packet in container.demux():
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)
    return "in.mkv"


def read_container_metadata(path):
    def convert_to_ms(timestamp, time_base):
        return round(1000 * timestamp * float(time_base))

    with av.open(str(path)) as container:
        tags = {name.lower(): value for name, value in container.metadata.items()}
        chapters = [
            (convert_to_ms(chapter["start"], chapter["time_base"]), chapter["metadata"]["title"])
            for chapter in container.chapters()
        ]
        cues = []
        for packet in container.demux(subtitles=0):
            if packet.size > 2:  # MP4 fills the gaps with empty cues of two bytes
                start_ms = convert_to_ms(packet.pts, packet.time_base)
                duration_ms = convert_to_ms(packet.duration, packet.time_base)
                cues.append((start_ms, duration_ms, packet.decode()[0].dialogue.decode()))
        return {
            "tags": {name: tags[name] for name in (*CREDITS, "location") if name in tags},
            "chapters": chapters,
            "cues": cues,
            "language": container.streams.subtitles[0].language,
        }


@pytest.mark.parametrize(
    ("suffix", "audio_codec", "sample_rate"),
    [
        ("ts", "aac", 44_100),
        ("ts", "mp2", 48_000),
        ("m2ts", "ac3", 48_000),
        ("mpg", "mp2", 32_000),
        ("wmv", "wmav2", 44_100),
        ("avi", "libmp3lame", 8000),
        ("avi", "pcm_s16le", 22_050),
        ("flv", "aac", 22_050),
        ("mov", "pcm_s16be", 192_000),
        ("mov", "pcm_mulaw", 37_800),
        ("webm", "libopus", 48_000),
    ],
)
def test_frames_and_audio_are_preserved_from_any_container(suffix, audio_codec, sample_rate):
    video_codec = VIDEO_CODECS_BY_SUFFIX[suffix]
    source = make_video(
        f"in.{suffix}", FRAMES, video_codec, "yuv420p", audio=[audio_codec], sample_rate=sample_rate
    )
    for copy_path in write_copies(source):
        tone_start, _, tone_duration = measure_tone(copy_path)
        assert len(decode_frames(copy_path)) == len(FRAMES)
        assert tone_start == pytest.approx(read_frame_times(copy_path)[0], abs=0.15)
        assert tone_duration == pytest.approx(0.48, abs=0.15)


@pytest.mark.parametrize("second_sample_rate", [48_000, 32_000])
def test_concatenated_recordings_play_in_sequence(second_sample_rate):
    recording_paths = [
        make_video(f"{index}.ts", FRAMES, "libx264", "yuv420p", audio=["aac"], sample_rate=sample_rate)
        for index, sample_rate in enumerate((48_000, second_sample_rate))
    ]
    concatenate_files(recording_paths, "in.ts")
    for copy_path in write_copies("in.ts"):
        frame_times = read_frame_times(copy_path)
        assert len(frame_times) == 24
        assert max(np.diff(frame_times)) < 0.13
        tone_start, tone_end, _ = measure_tone(copy_path)
        assert tone_start == pytest.approx(frame_times[0], abs=0.06)
        assert tone_end == pytest.approx(frame_times[-1] + 0.04, abs=0.06)


def test_frames_of_another_size_are_scaled_to_the_first_size():
    portrait_frames = [np.array(Image.fromarray(frame[:, 32:96]).resize((128, 192))) for frame in FRAMES]
    make_video("landscape.ts", FRAMES, "libx264", "yuv420p")
    make_video("portrait.ts", portrait_frames, "libx264", "yuv420p")
    concatenate_files(["landscape.ts", "portrait.ts"], "in.ts")
    notes = NoteRecorder()
    last_frame = read_video("in.ts", notes)[-1]
    assert compute_psnr(last_frame[:, 32:96], FRAMES[-1][:, 32:96]) > 29
    assert last_frame[:, :30].max() < 3
    assert notes == ["in.ts changes its size; every frame is scaled to 128×96."]
    assert [len(decode_frames(copy_path)) for copy_path in write_copies("in.ts")] == [24] * 4


def test_interlaced_video_is_deinterlaced():
    def enable_interlacing(_, stream):
        stream.codec_context.options = {"crf": "5", "flags": "+ildct"}  # the bottom field comes first

    field_images = make_panning_frames(128, 96, 96)[::4]
    bottom_fields = field_images[::2]
    top_fields = field_images[1::2]
    is_odd_row = np.arange(96)[:, None, None] % 2
    interlaced_frames = list(np.where(is_odd_row, bottom_fields, top_fields))
    path = make_video("in.mkv", interlaced_frames, "libx264", "yuv422p", prepare=enable_interlacing)
    notes = NoteRecorder()
    frames = read_video(path, notes)
    assert compute_psnr(frames, bottom_fields) > compute_psnr(interlaced_frames, bottom_fields) + 6
    (note,) = notes
    assert "is interlaced" in note


@pytest.mark.parametrize(
    ("attribute_name", "max_code", "expected_rejections"),
    [("colorspace", 14, ["YCgCo", "Y'D'zD'x", "ICtCp"]), ("color_primaries", 14, []), ("color_trc", 18, [])],
    ids=["colorspace", "color_primaries", "color_trc"],
)
def test_every_color_code_is_decoded_or_rejected_by_name(attribute_name, max_code, expected_rejections):
    error_messages = []
    for code in range(1, max_code + 1):
        set_color_code = partial(set_codec_attribute, attribute_name, code)
        path = make_video("in.mkv", FRAMES[:1], "libx264", "yuv420p", prepare=set_color_code)
        min_psnr_db = 8 if code in HDR_TRANSFER_CODES else 27
        try:
            assert compute_psnr(read_video(path), FRAMES[:1]) > min_psnr_db
        except InputError as error:
            error_messages.append(str(error))
    for message, expected_name in zip(error_messages, expected_rejections, strict=True):
        assert f" {expected_name}, " in message


@pytest.mark.parametrize("damage_type", ["truncated", "zeroed"])
@pytest.mark.parametrize("suffix", ["mkv", "streamed.mkv", "wmv", "ts", "m2ts", "gif", "flv", "y4m"])
def test_damaged_video_is_rejected_unless_discard_corrupt_is_set(cli, suffix, damage_type):
    path = Path(f"in.{suffix}")
    frames = make_panning_frames(128, 96, 120)[::3]
    pixel_format = "rgb8" if suffix == "gif" else "yuv420p"
    options = {"live": "1"} if suffix == "streamed.mkv" else {}
    make_video(path, frames, VIDEO_CODECS_BY_SUFFIX[suffix], pixel_format, container_options=options)
    assert len(read_video(path)) == 40

    data = path.read_bytes()
    damage_offset = (len(data) * 2 // 3) | 1
    damaged_data = data[:damage_offset]
    if damage_type == "zeroed":
        zero_count = len(data) // 6
        damaged_data += bytes(zero_count) + data[damage_offset + zero_count :]
    path.write_bytes(damaged_data)
    assert_input_error(cli, ["fit", path], "is cut off or damaged")
    notes = NoteRecorder()
    assert 0 < len(read_video(path, notes, discard_corrupt=True)) < 40
    assert "Reading what is left" in notes[0]


def test_damage_inside_a_rendered_frame_is_detected(cli):
    path = stegacli.render(GOLDEN_DIRECTORY / "v3.safetensors", "in.mkv").output
    data = bytearray(path.read_bytes())
    damage_offset = len(data) // 2
    data[damage_offset : damage_offset + 9] = bytes(9)
    path.write_bytes(data)
    assert_input_error(cli, ["fit", "in.mkv"], "a frame cannot be decoded")


def test_truncated_video_is_fitted_and_signed_with_discard(cli):
    data = Path(make_video("in.mkv", FRAMES, audio=["aac"])).read_bytes()
    Path("in.mkv").write_bytes(data[: len(data) * 2 // 3])
    assert cli("fit", "in.mkv", "--discard", "--size", "60k", "--epochs", 1).code == 0
    assert cli("sign", "in.mkv", "--discard", "--text", "a").code == 0
    frame_count = stegacli.info("model.safetensors").frames
    assert 4 < frame_count < 12
    assert len(decode_frames("in.signed.mp4")) == frame_count


def test_recording_may_start_between_keyframes():
    set_gop_size = partial(set_codec_attribute, "gop_size", 6)
    data = Path(make_video("in.ts", FRAMES * 2, "mpeg2video", "yuv420p", prepare=set_gop_size)).read_bytes()
    skipped_packet_count = len(data) // TS_PACKET_BYTES // 3
    Path("in.ts").write_bytes(data[TS_PACKET_BYTES * skipped_packet_count :])
    assert len(read_video("in.ts")) >= 12


@pytest.mark.parametrize("source", ["in.mkv", "in.webm", "frames"])
def test_transparent_pixels_are_not_exposed(source):
    alpha = np.full((96, 128), 255, np.uint8)
    alpha[:, :32] = 0
    frames = [np.dstack([frame, alpha]) for frame in FRAMES[:3]]
    if source == "in.mkv":
        make_video(source, frames, "ffv1", "bgra")
    elif source == "in.webm":
        make_video(source, frames, "libvpx-vp9", "yuva420p")
    else:
        Path(source).mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(f"{source}/{index}.png")

    notes = NoteRecorder()
    assert read_video(source, notes)[0][:, :28].min() > 245
    assert "has transparency" in notes[0]
    opaque_copy_path = stegacli.sign(source, "a", "out.mp4", key=KEY).output
    assert decode_frames(opaque_copy_path)[0][:, :28].min() > 235
    with av.open(str(stegacli.sign(source, "a", "out.mkv", key=KEY).output)) as container:
        copied_alpha = next(container.decode()).to_ndarray(format="rgba")[..., 3]
    assert compute_psnr(copied_alpha, alpha) > 35
    assert stegacli.verify("out.mkv", key=KEY).signature == "a"


def test_subtitles_chapters_and_credits_are_kept_and_dropped_tags_are_reported():
    expected = {
        "tags": CREDITS,
        "chapters": [(0, "One"), (200, "Twö")],
        "cues": SUBTITLE_CUES,
        "language": "fra",
    }
    notes = NoteRecorder()
    copy_paths = list(write_copies(make_video_with_metadata(), notes))
    assert [read_container_metadata(path) for path in copy_paths] == [expected] * 4
    assert notes.count("Left out of in.mkv: its tags for location.") == 3
    converted_path = stegacli.sign("rendered.mp4", "a", "back.mkv", key=KEY).output
    assert read_container_metadata(converted_path) == expected
    golden_rendering_path = stegacli.render(GOLDEN_DIRECTORY / "v3.safetensors", "golden.mkv").output
    assert read_container_metadata(golden_rendering_path) == expected

    excerpt_path = stegacli.render("model.safetensors", "excerpt.mkv", frames=slice(3, 9)).output
    excerpt_metadata = read_container_metadata(excerpt_path)
    assert excerpt_metadata["chapters"] == [(0, "One"), (80, "Twö")]
    assert excerpt_metadata["cues"] == [(0, 80, "First é"), (160, 80, "Second")]
