"""Content that a container trims, crops or logs as telemetry reaches no copy. Each change is reported."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from support import NoteRecorder, compute_psnr, decode_audio, decode_frames, make_panning_frames, make_video

import stegacli
from stegacli import Settings

FRAMES = make_panning_frames(160, 112, 40)
DJI_TELEMETRY_CUE = "[iso: 100] [latitude: 1.234567] [longitude: 7.654321] [rel_alt: 30.0]"
AAC_FRAME_SAMPLES = 1024
C2PA_BOX_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")


def make_h264_video(path, frame_count=10, **options):
    return make_video(path, FRAMES[:frame_count], "libx264", "yuv420p", **options)


def make_subtitled_video(path, cues):
    def add_subtitles(output, _):
        stream = output.add_stream("ass")
        stream.codec_context.subtitle_header = b"[Script Info]\n"
        stream.time_base = Fraction(1, 1000)
        for index, cue in enumerate(cues):
            packet = av.Packet(f"{index},0,Default,,0,0,0,,{cue}".encode())
            packet.stream = stream
            packet.time_base = stream.time_base
            packet.pts = packet.dts = 10 * index
            packet.duration = 10
            output.mux(packet)

    return make_h264_video(path, prepare=add_subtitles)


def remux_video(input_path, output_path, trimmed_seconds=0):
    """Copy all packets, `trimmed_seconds` earlier. MP4 hides those with negative times in an edit list."""
    with av.open(input_path) as source, av.open(output_path, "w") as output:
        output_streams = {stream: output.add_stream_from_template(stream) for stream in source.streams}
        for packet in source.demux():
            if not packet.size:
                continue
            shift = int(trimmed_seconds / Fraction(str(packet.time_base)))
            packet.pts -= shift
            packet.dts -= shift
            packet.stream = output_streams[packet.stream]
            output.mux(packet)
    return output_path


def insert_sample_entry_box(path, box, entry_type=b"avc1"):
    """Append `box` to the sample entry. The `moov` box must come last, so that no chunk offset changes."""
    data = bytearray(Path(path).read_bytes())
    type_offset = data.rindex(b"moov")
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", entry_type):
        type_offset = data.index(box_type, type_offset)
        box_offset = type_offset - 4
        (box_size,) = struct.unpack_from(">I", data, box_offset)
        struct.pack_into(">I", data, box_offset, box_size + len(box))
    entry_end = box_offset + box_size
    data[entry_end:entry_end] = box
    Path(path).write_bytes(data)


def write_copies(source):
    """Return the paths of a signed copy in the source's container, a lossless one, and two renderings."""
    same_format_path = stegacli.sign(source, "me", "same_format/").copies[0].output
    lossless_path = stegacli.sign(source, "me", "lossless.mkv").output
    stegacli.fit(source, settings=Settings(epochs=1, size=60_000, keep_poor=True))
    rendering_paths = [
        stegacli.render("model.safetensors", name).output for name in ("model.mp4", "model.mkv")
    ]
    return [same_format_path, lossless_path, *rendering_paths]


def sign_and_get_notes(source, output=None):
    notes = NoteRecorder()
    stegacli.sign(source, "me", output, progress=notes)
    return " ".join(notes)


def count_stored_samples(path):
    """Count the audio samples in `path`, including those that an edit list hides."""
    options = {} if Path(path).suffix == ".mkv" else {"ignore_editlist": "1"}
    with av.open(str(path), options=options) as container:
        return sum(frame.samples for frame in container.decode(audio=0))


@pytest.mark.parametrize(("audio_codec", "suffix"), [("aac", ".mp4"), ("pcm_s16le", ".mov")])
def test_audio_trimmed_by_an_edit_list_is_in_no_copy(audio_codec, suffix):
    full_path = make_h264_video(f"full{suffix}", 40, audio=[audio_codec])
    trimmed_path = remux_video(full_path, f"trimmed{suffix}", trimmed_seconds=Fraction(6, 5))
    expected_sample_count = decode_audio(trimmed_path).shape[1]
    assert count_stored_samples(trimmed_path) > 3 * expected_sample_count
    for copy_path in write_copies(trimmed_path):
        assert len(decode_frames(copy_path)) == 10
        assert abs(decode_audio(copy_path).shape[1] - expected_sample_count) <= AAC_FRAME_SAMPLES
        assert count_stored_samples(copy_path) <= expected_sample_count + 3 * AAC_FRAME_SAMPLES


@pytest.mark.parametrize("source", ["in.mov", "in.mkv"])
def test_area_cropped_by_the_container_is_in_no_copy(source):
    make_h264_video("in.mov")
    insert_sample_entry_box("in.mov", struct.pack(">I4s8i", 40, b"clap", 120, 1, 100, 1, 10, 1, 0, 1))
    remux_video("in.mov", "in.mkv")  # converts the `clap` box to PixelCrop elements
    same_format_path, lossless_path, *rendering_paths = write_copies(source)
    assert compute_psnr(decode_frames(lossless_path)[0], FRAMES[0][6:106, 30:150]) > 30
    for copy_path in (same_format_path, *rendering_paths):
        assert decode_frames(copy_path)[0].shape == (100, 120, 3)


def test_gps_telemetry_is_in_no_copy_and_no_model():
    for copy_path in write_copies(make_subtitled_video("drone.mkv", [DJI_TELEMETRY_CUE] * 3)):
        assert b"latitude" not in copy_path.read_bytes()
    assert b"latitude" not in Path("model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("cues", "is_telemetry"),
    [
        ([DJI_TELEMETRY_CUE], True),
        (["F/2.8, SS 100, GPS (8.5432, 47.3769, 19), D 12m"], True),
        (["$GPRMC,123519,A,4807.038,N,01131.000,E"], True),
        (["12km/h N48.137154 E11.576124"], True),
        (["48°8'13\" N"], True),
        (["no fix"] * 20 + ["48.137154, 11.576124"] * 5, True),
        (["Turn the GPS off at home.", "It costs 3.50, or 4.25.", r"{\pos(10.12345,20.12345)}Hello"], False),
        (["Hello."] * 30 + ["The wreck lies at 41.7325, -49.9469."], False),
    ],
)
def test_telemetry_is_distinguished_from_subtitles(cues, is_telemetry):
    notes = sign_and_get_notes(make_subtitled_video("in.mkv", cues), "out.mkv")
    assert ("GPS telemetry" in notes) == is_telemetry
    with av.open("out.mkv") as container:
        are_subtitles_dropped = not container.streams.subtitles
    assert are_subtitles_dropped == is_telemetry


def test_floating_point_audio_is_copied_if_supported_and_otherwise_converted_with_a_note():
    source = make_h264_video("in.mov", audio=["pcm_f32le"])
    for output, copy_path in (("same_format/", "same_format/in.mov"), ("out.mkv", "out.mkv")):
        assert "converted" not in sign_and_get_notes(source, output)
        assert np.array_equal(decode_audio(copy_path), decode_audio(source))
    assert "converted from pcm_f32le to aac" in sign_and_get_notes(source, "out.mp4")


def test_dropped_c2pa_manifest_is_reported():
    with Path(make_h264_video("in.mp4")).open("ab") as file:
        file.write(struct.pack(">I4s", 24, b"uuid") + C2PA_BOX_UUID)
    assert "its C2PA manifest" in sign_and_get_notes("in.mp4")


def test_dropped_second_view_is_reported():
    make_video("in.mp4", FRAMES[:10], "libx265", "yuv420p")
    # The box holds one parameter set, for layer 1.
    layer_box = struct.pack(">I4s", 23, b"lhvC") + bytes.fromhex("01f000fccf01 a20001 0004 44094802")
    insert_sample_entry_box("in.mp4", layer_box, b"hev1")
    assert "its second view" in sign_and_get_notes("in.mp4")
