"""End-to-end tests with the file variants that users have. Several of these broke other tools."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin
from support import (
    NoteRecorder,
    assert_input_error,
    build_command_line,
    compute_psnr,
    decode_audio,
    decode_frames,
    load_sample_image,
    make_panning_frames,
    make_video,
    read_frame_times,
    read_pixels,
)

import stegacli
from stegacli import Key, Settings
from stegacli.files.inputs import Input
from stegacli.media.image.icc_profiles import WIDE_GAMUT_CHROMATICITIES
from stegacli.media.image.image_io import read_srgb_pixels
from stegacli.media.video.reader import open_video

KEY = Key(bytes(range(32)))
DISPLAY_P3_PRIMARIES = 12  # The code point in ITU-T H.273.
DISPLAY_P3_CHRM_CHUNK = struct.pack(
    ">8I", *(round(100_000 * value) for value in WIDE_GAMUT_CHROMATICITIES[DISPLAY_P3_PRIMARIES])
)


def read_srgb_file(path):
    return read_srgb_pixels(Input(Path(path)))


def read_16_bit_png(path):
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    padded_rows = np.frombuffer(frame.planes[0], ">u2").reshape(frame.height, -1)
    channel_count = len(frame.format.components)
    return padded_rows[:, : frame.width * channel_count].reshape(frame.height, frame.width, channel_count)


def write_16_bit_image(path, pixel_format, channel_count):
    """Write a sample image whose low bytes are random, and return its samples."""
    width, height = 128, 96
    rgba = np.array(load_sample_image("coffee.png", (width, height)).convert("RGBA"), np.uint16)
    channel_indices = {1: [1], 2: [1, 3], 3: [0, 1, 2], 4: [0, 1, 2, 3]}[channel_count]
    samples = rgba[..., channel_indices] << 8
    samples |= np.random.default_rng(0).integers(256, size=samples.shape, dtype=np.uint16)
    frame = av.VideoFrame(width, height, pixel_format)
    frame.planes[0].update(samples.astype(">u2" if pixel_format.endswith("be") else "<u2").tobytes())

    encoder = av.CodecContext.create(Path(path).suffix[1:], "w")
    encoder.width = width
    encoder.height = height
    encoder.pix_fmt = pixel_format
    encoder.time_base = 1
    packets = encoder.encode(frame) + encoder.encode(None)
    Path(path).write_bytes(b"".join(map(bytes, packets)))
    return samples


@pytest.mark.parametrize("survive", ["jpeg", "none"])
@pytest.mark.parametrize(
    ("suffix", "pixel_format", "channel_count"),
    [
        ("png", "gray16be", 1),
        ("png", "ya16be", 2),
        ("png", "rgb48be", 3),
        ("png", "rgba64be", 4),
        ("tiff", "rgb48le", 3),
        ("ppm", "rgb48be", 3),
    ],
)
def test_16_bit_cover_keeps_its_low_bytes(suffix, pixel_format, channel_count, survive):
    cover = write_16_bit_image(f"cover.{suffix}", pixel_format, channel_count)
    if channel_count == 2:
        cover = cover[..., [0, 0, 0, 1]]  # Greyscale with alpha is written as RGBA.
    stegacli.image_embed(f"cover.{suffix}", "hi", key=KEY, survive=survive)
    stego = read_16_bit_png("cover.stego.png")
    assert np.array_equal(stego & 255, cover & 255)
    assert compute_psnr(stego / 257, cover / 257) > 38
    assert stegacli.image_reveal("cover.stego.png", key=KEY).payload == "hi"


def test_16_bit_cover_keeps_metadata_and_has_orientation_applied():
    samples = np.array(load_sample_image("camera.png", (120, 90)).convert("L"), np.uint16) * 256 + 77
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "Example Studio"})
    Image.fromarray(samples).save("cover.png", exif=exif, dpi=(300, 300))
    stegacli.image_embed("cover.png", "hi", key=KEY, survive="none")
    with Image.open("cover.stego.png") as stego:
        assert np.abs(np.array(stego, int) - np.rot90(samples, -1)).max() == 256
        assert dict(stego.getexif()) == {ExifTags.Base.Artist: "Example Studio"}
        assert stego.info["dpi"] == pytest.approx((300, 300), abs=0.1)


def write_solid_png(path, color, **chunks):
    png_info = PngImagePlugin.PngInfo()
    for chunk_type, body in chunks.items():
        png_info.add(chunk_type.encode(), body)
    mode = "L" if isinstance(color, int) else "RGB"
    Image.new(mode, (96, 96), color).save(path, pnginfo=png_info)


@pytest.mark.parametrize(
    ("stored_color", "chunks", "expected_srgb"),
    [
        ((64, 64, 64), {"gAMA": (100_000).to_bytes(4)}, (137, 137, 137)),
        (64, {"gAMA": (100_000).to_bytes(4)}, (137, 137, 137)),
        ((64, 64, 64), {"gAMA": (45_455).to_bytes(4)}, (64, 64, 64)),
        ((234, 51, 35), {"cHRM": DISPLAY_P3_CHRM_CHUNK}, (255, 0, 0)),  # The sRGB red, in Display P3.
        ((117, 251, 76), {"cICP": bytes([DISPLAY_P3_PRIMARIES, 13, 0, 1])}, (0, 255, 0)),
    ],
)
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_color_space_without_icc_profile_is_preserved(stored_color, chunks, expected_srgb, suffix):
    write_solid_png("cover.png", stored_color, **chunks)
    assert read_srgb_file("cover.png")[0, 0].tolist() == pytest.approx(expected_srgb, abs=4)
    stegacli.image_embed("cover.png", "a", f"out.{suffix}", key=KEY)
    assert np.median(read_srgb_file(f"out.{suffix}"), (0, 1)) == pytest.approx(expected_srgb, abs=7)


def test_wide_gamut_heic_keeps_its_colors():
    Image.new("RGB", (96, 96), (200, 100, 60)).save(
        "wide.heic",
        quality=95,
        color_primaries=DISPLAY_P3_PRIMARIES,
        transfer_characteristics=13,
        matrix_coefficients=6,
        full_range_flag=1,
    )
    cover = read_srgb_file("wide.heic")
    assert cover[0, 0].tolist() == pytest.approx((215, 93, 48), abs=4)
    for suffix in ("png", "heic"):
        stegacli.image_embed("wide.heic", "a", key=KEY, suffix=suffix)
        assert compute_psnr(cover, read_srgb_file(f"wide.stego.{suffix}")) > 35


def test_hdr_image_is_rejected(cli):
    write_solid_png("hdr.png", (1, 2, 3), cICP=bytes([9, 16, 0, 1]))
    assert_input_error(cli, ["image-embed", "hdr.png", "--text", "a", "--public"], "is an HDR image")


def test_one_pixel_cover_is_rejected_with_required_size(cli):
    Image.new("RGB", (1, 1)).save("dot.png")
    for level in ("jpeg", "none", "crop"):
        assert_input_error(
            cli, ["image-embed", "dot.png", "--text", "a", "--survive", level], "use a cover of"
        )
    assert cli("image-reveal", "dot.png").code == 1


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
def test_60_megapixel_cover_needs_under_4_gb():
    load_sample_image("coffee.png", (950, 632)).resize((9500, 6320)).save("cover.jpg")
    command = build_command_line("image-embed", "cover.jpg", "--text", "hi", "--public", "-o", "out.jpg")
    process = subprocess.Popen(command)
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    process.wait()
    assert wait_status == 0
    assert resource_usage.ru_maxrss < 4_000_000


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_animated_image_is_fitted_with_its_frame_times(suffix):
    path = f"clip.{suffix}"
    frames = make_panning_frames(64, 48, 9)[::4]
    images = [Image.fromarray(frame) for frame in frames]
    images[0].save(path, save_all=True, append_images=images[1:], duration=[40, 200, 80], quality=95)
    assert stegacli.info(path).frames == 3
    stegacli.fit(path, settings=Settings(size=60_000, epochs=60))
    stegacli.render("model.safetensors")
    assert read_frame_times("model.mkv") == pytest.approx([0, 0.04, 0.24])
    assert compute_psnr(decode_frames("model.mkv"), frames) > 24


def test_portrait_video_keeps_its_size_audio_and_hidden_image():
    scene = np.array(load_sample_image("astronaut.png", (362, 640)))
    frames = [scene[:, :360].copy(), scene[:, 2:].copy()]
    video_path = make_video("video.mp4", frames, "libx264", "yuv420p", audio=["aac"])
    load_sample_image("chelsea.png", (60, 40)).save("cat.png")
    stegacli.embed(video_path, "cat.png", settings=Settings(epochs=25))
    stegacli.render("model.safetensors")
    assert compute_psnr(decode_frames("model.mkv"), frames) > 24
    assert np.array_equal(decode_audio("model.mkv")[:, 1024:2048], decode_audio(video_path)[:, 1024:2048])
    stegacli.reveal("model.mkv", decoder="model.decoder.safetensors")
    assert compute_psnr(read_pixels("revealed/cat.png"), read_pixels("cat.png")) > 36


def test_video_over_ten_minutes_is_segmented_and_keeps_its_timing():
    frames = make_panning_frames(32, 32, 61) * 11
    timestamps_ms = [1000 * index for index in range(len(frames))]
    video_path = make_video("video.mkv", frames, timestamps_ms=timestamps_ms)
    stegacli.fit(video_path, settings=Settings(size=60_000, epochs=1))
    assert stegacli.info("model.safetensors").segments == 3
    stegacli.render("model.safetensors", frames=slice(-3, None))
    assert read_frame_times("model.mkv") == [0, 1, 2]


def test_default_video_track_is_selected():
    with av.open("video.mkv", "w") as container:
        streams = [container.add_stream("ffv1", 25, width=side, height=side) for side in (32, 48)]
        streams[1].disposition = av.stream.Disposition.default
        container.start_encoding()
        for stream in streams:
            side = stream.codec_context.width
            frame = av.VideoFrame.from_ndarray(np.zeros((side, side, 3), np.uint8), format="rgb24")
            container.mux(stream.encode(frame) + stream.encode(None))
    info = stegacli.info("video.mkv")
    assert info.width == 48
    assert info.frames == 1


def write_solid_video(path, pixel_format, plane_values, **color_tags):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 25, width=32, height=32, pix_fmt=pixel_format)
        frame = av.VideoFrame(32, 32, pixel_format)
        for plane, value in zip(frame.planes, plane_values, strict=True):
            np.frombuffer(plane, "<u2" if "10" in pixel_format else "u1")[:] = value
        for tag, value in color_tags.items():
            setattr(stream.codec_context, tag, value)
            setattr(frame, tag, value)
        container.mux(stream.encode(frame) + stream.encode(None))


BT2020_PQ_TAGS = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}


@pytest.mark.parametrize(
    ("pixel_format", "plane_values", "color_tags", "expected_rgb", "tolerance"),
    [
        ("yuv420p", (30, 128, 128), {"color_range": 2}, (30, 30, 30), 1),
        ("yuv420p", (30, 128, 128), {"color_range": 1}, (16, 16, 16), 1),
        ("yuv420p", (63, 102, 240), {"colorspace": 1}, (255, 0, 0), 2),
        ("yuv420p", (81, 90, 240), {"colorspace": 6}, (255, 0, 0), 2),
        # This is 7 nits in PQ. Without tone mapping it would be decoded as 69, which is too bright.
        ("yuv420p10le", (300, 512, 512), BT2020_PQ_TAGS, (48, 48, 48), 12),
    ],
)
def test_color_range_matrix_and_hdr_tags_are_applied(
    pixel_format, plane_values, color_tags, expected_rgb, tolerance
):
    write_solid_video("video.mkv", pixel_format, plane_values, **color_tags)
    notes = NoteRecorder()
    (frame,) = open_video(Input(Path("video.mkv")), notes).read_frames()
    assert frame[9, 9].tolist() == pytest.approx(expected_rgb, abs=tolerance)
    expected_note_count = 1 if "color_trc" in color_tags else 0
    assert len(notes) == expected_note_count
    assert all("tone-mapped" in note for note in notes)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_shell_completion_completes_command_name(shell):
    environment = os.environ | {
        "COMP_WORDS": "stegacli image-r",
        "COMP_CWORD": "1",
        "_TYPER_COMPLETE_ARGS": "stegacli image-r",
        "_STEGACLI_COMPLETE": f"complete_{shell}",
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    assert b"image-reveal" in subprocess.check_output(build_command_line(), env=environment)
