import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    compute_psnr,
    concatenate_videos,
    decode_audio,
    decode_frames,
    get_sample_video_path,
    load_sample_image,
    make_panning_frames,
    make_video,
    read_frame_times,
    read_pixels,
)

import stegacli
from stegacli import Key, NothingFoundError
from stegacli.files.inputs import Input
from stegacli.media.video.reader import open_video
from stegacli.progress import NO_PROGRESS
from stegacli.schemes.video.data_qim import extractor, planner
from stegacli.schemes.video.data_qim.embedder import QimStrength
from stegacli.schemes.video.data_qim.erasure import ErasedVideo
from stegacli.schemes.video.data_qim.grid import PatchGrid, choose_grid, list_candidate_grids
from stegacli.schemes.video.data_qim.layout import StripeHeader, StripeLayout
from stegacli.schemes.video.data_qim.synchronization import MarkSynchronizer

KEY_PATH = GOLDEN_DIRECTORY / "v1.key"
KEY = Key.load(KEY_PATH)
NOTES = np.random.default_rng(0).bytes(200)
SMALL_VIDEO_FRAME_COUNT = 30
BUNDLE_OVERHEAD_BYTES = 9  # For one incompressible file with a one-letter name.


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    """A video with audio, and its copy with a signature and with NOTES at level `upload`."""
    directory = tmp_path_factory.mktemp("embedded")
    frames = decode_frames(get_sample_video_path("bikes.mp4"), 75)
    cover_path = make_video(directory / "video.mp4", frames, "libx264", "yuv420p", audio=["aac"])
    notes_path = directory / "nötes.bin"
    notes_path.write_bytes(NOTES)
    result = stegacli.video_embed(
        cover_path, directory / "holiday.mp4", attach=notes_path, sign="me", key=KEY
    )
    return SimpleNamespace(cover_path=cover_path, output_path=result.output, result=result)


@pytest.fixture(scope="module")
def shared_small_video(tmp_path_factory):
    frames = make_panning_frames(192, 128, SMALL_VIDEO_FRAME_COUNT)
    return make_video(tmp_path_factory.mktemp("small") / "small.mp4", frames, "libx264", "yuv420p")


@pytest.fixture
def small_video(shared_small_video):
    """The path of a small video in the working directory."""
    return Path(shutil.copy(shared_small_video, "small.mp4"))


@pytest.fixture(scope="module")
def marked_small_video(shared_small_video, tmp_path_factory):
    """The path of a small video that carries one file at level `none`."""
    directory = tmp_path_factory.mktemp("marked_small")
    (directory / "a").write_text("a")
    result = stegacli.video_embed(
        shared_small_video, directory / "first.mp4", attach=directory / "a", survive="none", key=KEY
    )
    return result.output


def reencode_video(
    path, crf, frame_slice=slice(None), size=None, frame_rate=25, codec="libx264", source_frame_rate=25
):
    """Re-encode as a video platform does, without color tags, and return the path of the copy."""
    with av.open(str(path)) as source:
        frames = list(source.decode(video=0))[frame_slice]
    width, height = size or (frames[0].width, frames[0].height)
    codec_options = {"crf": str(crf), "preset": "veryfast"}
    if codec == "libx265":
        codec_options["x265-params"] = "log-level=none"

    with av.open("copy.mkv", "w") as output:
        stream = output.add_stream(codec, frame_rate, codec_options)
        stream.codec_context.width = width
        stream.codec_context.height = height
        for frame_index in range(len(frames) * frame_rate // source_frame_rate):
            source_frame = frames[frame_index * source_frame_rate // frame_rate]
            frame = av.VideoFrame.from_ndarray(source_frame.to_ndarray(), "yuv420p")
            frame = frame.reformat(width, height, interpolation="BICUBIC")
            frame.pts = frame_index
            frame.time_base = Fraction(1, frame_rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return "copy.mkv"


def reveal_files(path, key=KEY):
    """Return the contents of the files that `path` carries, by name."""
    names = stegacli.reveal(path, key=key, force=True).attachments
    return {name: Path("revealed", name).read_bytes() for name in names}


def write_random_file(path, byte_count):
    contents = np.random.default_rng(0).bytes(byte_count)
    Path(path).write_bytes(contents)
    return contents


def synchronize_mark(video, level="upload"):
    synchronizer = MarkSynchronizer(video, [KEY], level)
    for frame_index, timed_frame in enumerate(video.read_timed_frames("planes")):
        if synchronizer.needs_frame(frame_index):
            synchronizer.process_frame(timed_frame.frame, frame_index)
        if synchronizer.result:
            break
    return synchronizer.finish_search()


def open_video_file(path):
    return open_video(Input(Path(path)), NO_PROGRESS)


def test_output_is_standard_h264_with_audio_files_and_signature(embedded):
    output_path = embedded.output_path
    cover_path = embedded.cover_path
    assert reveal_files(output_path) == {"nötes.bin": NOTES}
    verification = stegacli.verify(output_path, key=KEY)
    assert verification.verified is True
    assert verification.signature == "me"
    assert verification.attachments == ["nötes.bin"]

    with av.open(str(output_path)) as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
    assert np.array_equal(decode_audio(output_path), decode_audio(cover_path))
    assert read_frame_times(output_path) == read_frame_times(cover_path)
    assert b"stega" not in output_path.read_bytes().lower()
    assert embedded.result.mark_psnr >= 42
    assert compute_psnr(decode_frames(output_path), decode_frames(cover_path)) > 37


@pytest.mark.parametrize(
    "distortion",
    [
        {"crf": 28},
        {"crf": 23, "size": (426, 182)},
        {"crf": 26, "codec": "libx265"},
        {"crf": 23, "frame_rate": 15},
        {"crf": 23, "frame_rate": 30, "size": (1130, 480)},
        {"crf": 20, "frame_slice": slice(33, 66)},
    ],
    ids=str,
)
def test_file_survives_reencoding(embedded, distortion):
    assert reveal_files(reencode_video(embedded.output_path, **distortion)) == {"nötes.bin": NOTES}


def test_full_payload_at_50_fps_survives_the_trial_distortion():
    frames = decode_frames(get_sample_video_path("bikes.mp4"), 120)
    make_video("fast.mp4", frames, "libx264", "yuv420p", timestamps_ms=list(range(0, 2400, 20)))
    capacity_bytes = stegacli.info("fast.mp4").capacity_bits["upload"] // 8
    contents = write_random_file("a", capacity_bytes - BUNDLE_OVERHEAD_BYTES)
    key = Key.new()
    stegacli.video_embed("fast.mp4", "out.mp4", attach="a", key=key)
    copy_path = reencode_video("out.mp4", 28, frame_rate=50, source_frame_rate=50)
    assert reveal_files(copy_path, key) == {"a": contents}


def test_truncated_copy_reports_the_recovered_fraction_and_writes_nothing(small_video, cli):
    write_random_file("file", 1500)
    stegacli.video_embed(small_video, "out.mp4", attach="file", survive="none", key=KEY)
    copy_path = reencode_video("out.mp4", 5, slice(12))
    result = cli("reveal", copy_path, "--key", KEY_PATH)
    recovered_percent = int(re.search(r"about (\d+)%", result.err)[1])
    assert result.code == 1
    assert 40 < recovered_percent < 100
    assert not Path("revealed").exists()
    assert not stegacli.verify(copy_path, key=KEY).verified


def test_frames_option_does_not_limit_the_search_for_files(marked_small_video):
    black_frames = [np.zeros((128, 192, 3), np.uint8)] * 5
    joined = concatenate_videos(
        "joined.mp4", make_video("black.mp4", black_frames, "libx264", "yuv420p"), marked_small_video
    )
    assert stegacli.reveal(joined, key=KEY, frames=slice(0, 2)).attachments == ["a"]


def test_wrong_key_or_unmarked_video_reveals_nothing(embedded):
    cases = [(embedded.output_path, Key.new()), (embedded.output_path, None), (embedded.cover_path, KEY)]
    for path, key in cases:
        with pytest.raises(NothingFoundError, match="nothing found"):
            stegacli.reveal(path, key=key)


def test_extraction_stops_when_the_payload_is_complete(embedded, monkeypatch):
    decode_planes = extractor._decode_planes
    decoded_frame_count = 0

    def decode_and_count_planes(video):
        nonlocal decoded_frame_count
        for frame in decode_planes(video):
            decoded_frame_count += 1
            yield frame

    monkeypatch.setattr(extractor, "_decode_planes", decode_and_count_planes)
    assert reveal_files(embedded.output_path)
    assert decoded_frame_count < 40


def test_extraction_does_not_import_torch(embedded):
    script = (
        "import sys, stegacli\n"
        "stegacli.reveal(sys.argv[1], 'other', key=stegacli.Key.load(sys.argv[2]))\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, embedded.output_path, KEY_PATH], check=True)


def test_capacity_from_info_fits_and_a_larger_payload_is_rejected(small_video, cli):
    capacity_bytes = json.loads(cli("info", small_video, "--json").out)["capacity_bits"]["none"] // 8
    arguments = ["embed", small_video, "--attach", "a", "--survive", "none", "-o"]
    contents = write_random_file("a", capacity_bytes - BUNDLE_OVERHEAD_BYTES)
    assert cli(*arguments, "out.mkv").code == 0
    assert reveal_files("out.mkv", None) == {"a": contents}

    write_random_file("a", 3 * capacity_bytes)
    assert_input_error(cli, [*arguments, "more.mp4"], f"{capacity_bytes:,} bytes with --survive none")
    assert "use 4 seconds of such video" in cli(*arguments, "more.mp4").err


def test_multi_stripe_payload_survives_the_loss_of_a_stripe(monkeypatch):
    monkeypatch.setattr(planner, "MAX_STRIPE_FRAMES", 10)
    make_video("long.mp4", make_panning_frames(192, 128, 120), "libx264", "yuv420p")
    contents = write_random_file("a", 4000)
    stegacli.video_embed("long.mp4", "out.mp4", attach="a", survive="none", key=KEY)
    assert reveal_files(reencode_video("out.mp4", 4, slice(16, None))) == {"a": contents}


def test_hidden_image_is_unchanged_if_it_fits(small_video, cli):
    load_sample_image("astronaut.png", (24, 24)).save("tiny.jpg")
    load_sample_image("coffee.png", (96, 64)).save("photo.png")
    result = cli("embed", small_video, "--survive", "none", "--json", "-o", "out.mp4", "--hide", "tiny.jpg")
    assert json.loads(result.out)["hidden"][0]["psnr"] is None
    assert reveal_files("out.mp4", None) == {"tiny.jpg": Path("tiny.jpg").read_bytes()}
    assert stegacli.verify("out.mp4", against="tiny.jpg").verified
    assert "not exactly photo.png" in stegacli.verify("out.mp4", against="photo.png").reason


def test_hidden_image_is_compressed_if_it_does_not_fit(small_video, cli):
    load_sample_image("coffee.png", (96, 64)).save("photo.png")
    result = cli("embed", small_video, "--survive", "none", "--json", "-o", "out.mp4", "--hide", "photo.png")
    (hidden_file,) = json.loads(result.out)["hidden"]
    reported_psnr_db = hidden_file["psnr"]
    assert list(reveal_files("out.mp4", None)) == ["photo.avif"]
    assert f"{reported_psnr_db:.1f} dB" in result.err
    actual_psnr_db = compute_psnr(read_pixels("revealed/photo.avif"), read_pixels("photo.png"))
    assert actual_psnr_db == pytest.approx(reported_psnr_db, abs=0.01)
    assert reported_psnr_db >= 30


def test_hidden_image_is_rejected_if_it_does_not_fit_at_30_db(small_video, cli):
    load_sample_image("astronaut.png", (400, 400)).save("large.png")
    arguments = ["embed", small_video, "--survive", "none", "-o", "x.mp4", "--hide", "large.png"]
    assert_input_error(cli, arguments, "at 30 dB")


def test_hidden_video_keeps_its_audio_and_timestamps(embedded):
    timestamps_ms = [0, 40, 200, 240, 700, 740]
    make_video("secret.mkv", make_panning_frames(96, 64, 6), timestamps_ms=timestamps_ms, audio=["pcm_s16le"])
    output_stream = io.BytesIO()
    result = stegacli.video_embed(
        embedded.cover_path, output_stream, hide="secret.mkv", survive="none", key=KEY
    )
    Path("out.mp4").write_bytes(output_stream.getvalue())

    assert [hidden_file.name for hidden_file in result.hidden] == ["secret.mp4"]
    assert list(reveal_files("out.mp4")) == ["secret.mp4"]
    expected_seconds = [timestamp_ms / 1000 for timestamp_ms in timestamps_ms]
    assert read_frame_times("revealed/secret.mp4") == pytest.approx(expected_seconds, abs=0.002)
    assert compute_psnr(decode_frames("revealed/secret.mp4"), decode_frames("secret.mkv")) > 30
    assert decode_audio("revealed/secret.mp4").std() == pytest.approx(0.3 / 2**0.5, rel=0.1)


def test_model_carries_videos_and_animations_as_attachments(job):
    make_video("secret.mp4", make_panning_frames(32, 32, 3), "libx264", "yuv420p")
    frames = [load_sample_image(name, (16, 16)) for name in ("coffee.png", "ihc.png")]
    frames[0].save("moving.gif", save_all=True, append_images=frames[1:])
    names = ["secret.mp4", "moving.gif"]
    stegacli.embed(job.clean, names, key=KEY)
    assert reveal_files("model.safetensors") == {name: Path(name).read_bytes() for name in names}


def test_verify_ignores_a_video_among_the_reference_images(job):
    shutil.copytree(job.images, "images")
    make_video("images/stray.mkv", make_panning_frames(32, 32, 2))
    assert stegacli.verify(job.model, against="images").verified


def test_existing_files_are_replaced_only_with_discard(small_video, cli):
    for name in ("a", "b"):
        Path(name).write_text(name)
    assert cli("embed", small_video, "--survive", "none", "--attach", "a", "-o", "first.mp4").code == 0
    replace_arguments = ["embed", "first.mp4", "--survive", "none", "--attach", "b", "-o", "second.mp4"]
    assert_input_error(cli, replace_arguments, "carries hidden files")
    assert_input_error(cli, ["sign", "first.mp4", "--text", "me"], "carries hidden files")
    assert cli(*replace_arguments, "--discard").code == 0
    assert reveal_files("second.mp4", None) == {"b": b"b"}


def test_discard_erases_a_mark_at_another_level(embedded):
    Path("b").write_text("b")
    result = stegacli.video_embed(
        embedded.output_path, "out.mp4", attach="b", survive="none", key=KEY, discard=True
    )
    assert result.mark_psnr < embedded.result.mark_psnr + 1  # The reported PSNR includes the erasure.
    assert reveal_files("out.mp4") == {"b": b"b"}
    assert synchronize_mark(open_video_file(embedded.output_path))
    assert not synchronize_mark(open_video_file("out.mp4"))
    copy_path = reencode_video("out.mp4", 28)
    with pytest.raises(NothingFoundError, match="nothing found"):
        reveal_files(copy_path)


def test_signing_with_discard_erases_files_from_a_lossless_output(marked_small_video):
    sign_result = stegacli.sign(marked_small_video, "me", "signed.mkv", key=KEY, discard=True)
    source_frames = list(open_video_file(marked_small_video).read_frames())
    actual_psnr_db = compute_psnr(decode_frames("signed.mkv"), source_frames)
    assert sign_result.mark_psnr == pytest.approx(actual_psnr_db, abs=0.3)
    verification = stegacli.verify("signed.mkv", key=KEY)
    assert verification.verified is True
    assert verification.signature == "me"
    assert verification.attachments == []


def test_erasure_has_the_same_psnr_in_rgb_and_yuv(marked_small_video):
    video = open_video_file(marked_small_video)
    erased_video = ErasedVideo(video, synchronize_mark(video, "none"))
    psnrs_db = {}
    for frame_format in ("rgb", "planes"):
        assert len(list(erased_video.read_timed_frames(frame_format))) == SMALL_VIDEO_FRAME_COUNT
        psnrs_db[frame_format] = 10 * np.log10(255**2 / erased_video.mean_mse)
    assert psnrs_db["rgb"] == pytest.approx(psnrs_db["planes"], abs=0.7)


def test_short_payload_barely_changes_flat_regions_and_black_bars():
    frames = []
    for source_frame in decode_frames(get_sample_video_path("bigbuckbunny.mp4"), 40):
        frame = np.pad(source_frame[::2, ::2], ((32, 32), (0, 0), (0, 0)))
        frame[32:-32, :160] = 128
        frames.append(frame)
    make_video("video.mp4", frames, "libx264", "yuv420p")
    Path("a").write_text("a short note")
    stegacli.video_embed("video.mp4", "out.mp4", attach="a", key=KEY)

    perturbation = np.subtract(decode_frames("out.mp4"), frames, dtype=float).mean(3)
    bar_std = perturbation[:, :16].std()
    flat_region_std = perturbation[:, 64:-64, :130].std()
    textured_region_std = perturbation[:, 64:-64, 200:].std()
    assert bar_std < 0.1
    assert flat_region_std < textured_region_std / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o out.mov", "cannot write .mov"),
        ("-o out.mp4 --time 1m", "Leave out --time"),
        ("-o out.mp4 --decoder d.safetensors", "Leave out --decoder"),
        ("-o out.mp4 --survive jpeg", "no level jpeg"),
        ("--survive none", "cannot write .safetensors"),
        ("-o small.mp4 --force", "is also an input"),
    ],
)
def test_embed_rejects_invalid_arguments(small_video, cli, arguments, message):
    Path("a").write_text("a")
    assert_input_error(cli, ["embed", small_video, "--attach", "a", *arguments.split()], message)


@given(height=st.integers(240, 4000), aspect_ratio=st.floats(0.4, 2.5), copy_height=st.integers(240, 1080))
def test_candidate_grids_include_the_embedding_grid_at_any_scale(height, aspect_ratio, copy_height):
    width = 2 * round(height * aspect_ratio / 2)
    copy_size = (2 * round(copy_height * width / height / 2), copy_height)
    grid = choose_grid("upload", (width, height), 1)
    if grid is None:
        return
    min_extractable_side = 1.5 * min(grid.row_count, grid.column_count) + 2
    if min(copy_size) >= min_extractable_side:
        assert grid in list_candidate_grids(copy_size, 1)


@given(
    message_count=st.integers(20, 5000),
    patch_count=st.integers(24, 900),
    bits_per_value=st.floats(0.1, 1),
    fill_fraction=st.floats(0, 1),
    level=st.sampled_from(list(planner.LEVEL_PROFILES)),
)
def test_any_payload_within_capacity_gets_a_valid_layout(
    message_count, patch_count, bits_per_value, fill_fraction, level
):
    trial_bits = np.full((2, patch_count), bits_per_value, np.float32)
    channel = planner.VideoQimChannel(PatchGrid(level, 96, 172), QimStrength(8, 2), message_count, trial_bits)
    if channel.capacity_bytes == 0:
        return
    header = channel.plan_header(25 + int(fill_fraction * (channel.capacity_bytes - 1)))
    assert header.is_valid
    header_llrs = 1 - 2 * header.encode_bits().astype(np.float32)
    assert StripeHeader.from_llrs(header_llrs) == header

    if not header.is_single_stripe:
        stripe_count = message_count // header.frame_count
        assert stripe_count * header.codeword_count * header.symbol_bytes > header.ciphertext_bytes
    slot_count = header.frame_count * len(StripeLayout(header).data_indices)
    stripe_message_bits = 8 * header.codeword_count * (header.symbol_bytes + 7)
    assert stripe_message_bits <= min(0.82 * bits_per_value, 0.75) * slot_count
    assert not replace(header, codeword_count=slot_count).is_valid


@pytest.mark.parametrize("level", ["upload", "none"])
def test_version_1_video_is_readable(level):
    expected_files = {"notes.txt": f"Version 1 of {level}.".encode()}
    assert reveal_files(GOLDEN_DIRECTORY / f"v1.{level}-level.mp4") == expected_files
