"""Models with several segments, and the estimation of motion."""

import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    compute_psnr,
    decode_audio,
    decode_frames,
    load_sample_image,
    make_panning_frames,
    make_video,
    read_frame_times,
    read_pixels,
    read_safetensors,
    render_frames,
    write_modified_copy,
)

import stegacli
from stegacli import Key, Settings
from stegacli.media.video.segmentation import choose_segment_lengths
from stegacli.nerv.motion import estimate_motion

KEY = Key(bytes(range(32)))
SIGNATURE_TEXT = "© 2027 Example Studio"
# This exceeds the capacity of one segment.
ATTACHMENT_BYTES = hashlib.shake_128().digest(90_000)


@pytest.fixture(scope="module")
def segmented(tmp_path_factory):
    """Return scenes of 6 and 12 frames, fitted as three segments with an image, a signature and a file."""
    directory = tmp_path_factory.mktemp("segmented")
    second_scene = [255 - frame[::-1] for frame in make_panning_frames(192, 128, 12)]
    frames = make_panning_frames(192, 128, 6) + second_scene
    video_path = make_video(directory / "video.mkv", frames, audio=["aac"])
    image_path = directory / "astronaut.png"
    load_sample_image("astronaut.png", (50, 50)).save(image_path)
    attachment_path = directory / "file.bin"
    attachment_path.write_bytes(ATTACHMENT_BYTES)
    settings = Settings(size=400_000, epochs=20, segment=8, device="cpu")
    model_path = directory / "model.safetensors"
    result = stegacli.embed(
        video_path,
        image_path,
        model_path,
        sign=SIGNATURE_TEXT,
        attach=attachment_path,
        key=KEY,
        settings=settings,
    )
    return SimpleNamespace(video=video_path, image=image_path, model=model_path, result=result, frames=frames)


def test_segments_end_at_scene_cuts_and_divide_the_parameter_count(segmented):
    header, tensors = read_safetensors(segmented.model)
    assert [shape["frames"] for shape in (header["network"], *header["later_networks"])] == [6, 6, 6]
    assert 350_000 < sum(tensor.size for name, tensor in tensors.items() if "network." in name) <= 400_000
    assert safetensors.torch.load_file(segmented.model).keys() == tensors.keys()

    frame_pairs = zip(render_frames(segmented.model), segmented.frames, strict=True)
    measured_psnr = np.mean([compute_psnr(actual, expected) for actual, expected in frame_pairs])
    assert segmented.result.video_psnr == pytest.approx(measured_psnr, abs=0.01)
    assert measured_psnr > 24

    info = stegacli.info(segmented.model)
    assert info.segments == 3
    assert info.frames == 18


@given(st.integers(1, 900), st.integers(1, 300), st.sets(st.integers(1, 899), max_size=6))
def test_segments_cover_the_video_within_the_length_limit(frame_count, max_length, cut_indices):
    frame_differences = [60 if index in cut_indices else 1 for index in range(frame_count)]
    lengths = choose_segment_lengths(frame_differences, max_length)
    assert sum(lengths) == frame_count
    assert max(lengths) <= max_length
    assert min(lengths) >= min(frame_count, 0.3 * max_length)


def test_segmentation_prefers_a_scene_cut_and_ignores_fast_motion():
    assert choose_segment_lengths([60 if index == 70 else 1 for index in range(160)], 100) == [70, 90]
    assert choose_segment_lengths([60] * 160, 100) == [80, 80]


def test_all_payloads_are_extracted_from_several_segments(segmented):
    assert stegacli.reveal(segmented.model, key=KEY).attachments == ["file.bin"]
    assert Path("revealed/file.bin").read_bytes() == ATTACHMENT_BYTES
    assert compute_psnr(read_pixels("revealed/astronaut.png"), read_pixels(segmented.image)) > 36
    stegacli.render(segmented.model, "end.mkv", frames=slice(12, None))
    assert stegacli.verify("end.mkv", key=KEY).signature == SIGNATURE_TEXT


def test_detail_layers_start_at_the_first_segment_and_a_second_embed_keeps_all_payloads(segmented):
    _, tensors = read_safetensors(segmented.model)
    assert tensors["detail.patterns"].size
    assert not tensors["1.detail.patterns"].size
    assert not tensors["2.detail.patterns"].size

    load_sample_image("coffee.png", (200, 150)).save("large.png")
    settings = Settings(epochs=10)
    result = stegacli.embed(segmented.model, "large.png", source=segmented.video, key=KEY, settings=settings)
    _, tensors = read_safetensors(result.model)
    assert tensors["2.detail.patterns"].size

    first_decoder_path = segmented.model.with_suffix(".decoder.safetensors")
    for decoder_path, image_path in ((first_decoder_path, segmented.image), (result.decoder, "large.png")):
        verification = stegacli.verify(result.model, key=KEY, decoder=decoder_path, against=image_path)
        assert verification.verified is True
        assert verification.signature == SIGNATURE_TEXT
        assert verification.attachments == ["file.bin"]


def test_damage_in_a_later_segment_is_detected(segmented):
    def zero_weight(header, tensors):
        tensors["1.network.stages.0.spread.weight"].fill(0)

    def remove_bias(header, tensors):
        del tensors["2.network.stages.0.out.bias"]

    damaged_path = write_modified_copy(segmented.model, "bad.safetensors", zero_weight)
    assert "damaged" in stegacli.verify(damaged_path, key=KEY).reason
    incomplete_path = write_modified_copy(segmented.model, "short.safetensors", remove_bias)
    with pytest.raises(stegacli.InputError, match="missing"):
        stegacli.render(incomplete_path, "out.mkv")
    assert not Path("out.mkv").exists()


def test_source_that_differs_in_a_later_segment_is_rejected(segmented, cli):
    make_video("other.mkv", segmented.frames[:12] + segmented.frames[:6])
    arguments = ["embed", segmented.model, "--sign", "a", "--source", "other.mkv"]
    assert_input_error(cli, arguments, "is not the video")


def test_frame_range_selects_its_frames_timestamps_audio_and_images(segmented, cli):
    all_frames = render_frames(segmented.model)
    assert cli("render", segmented.model, "--frames", "4:14", "-o", "part.mkv").code == 0
    assert np.array_equal(decode_frames("part.mkv"), all_frames[4:14])
    assert read_frame_times("part.mkv") == pytest.approx(np.arange(10) / 25)
    assert decode_audio("part.mkv").shape[1] == pytest.approx(0.4 * 48000, abs=1100)

    assert cli("render", segmented.model, "--frames", "16:", "-o", "end/").code == 0
    assert sorted(path.name for path in Path("end").iterdir()) == ["frame-000017.png", "frame-000018.png"]

    # `render_frames` has written measured.mkv.
    shutil.copy(segmented.result.decoder, "measured.decoder.safetensors")
    reveal_arguments = ["reveal", "measured.mkv", "--decoder", "measured.decoder.safetensors", "--frames"]
    assert "frames 6:18 hold no complete hidden image" in cli(*reveal_arguments, "6:").err
    assert cli(*reveal_arguments, ":6").code == 0

    assert_input_error(cli, ["render", segmented.model, "--frames", "18:20"], "has 18 frames")
    assert_input_error(cli, ["render", segmented.model, "--frames", "5"], "not a range")


def test_version_2_model_gives_its_golden_frames_and_attachment():
    model_path = GOLDEN_DIRECTORY / "v2.safetensors"
    expected_frames = read_pixels(GOLDEN_DIRECTORY / "v2.frames.png")
    assert compute_psnr(np.vstack(render_frames(model_path)), expected_frames) > 65
    assert stegacli.reveal(model_path, key=KEY).attachments == ["file.bin"]
    assert Path("revealed/file.bin").read_bytes() == ATTACHMENT_BYTES[:12_000]


def test_motion_estimate_tracks_a_pan():
    frames = make_panning_frames(160, 96, 24)[::2]
    shifts_y, shifts_x, _ = estimate_motion(frames + frames[-1:] * 6).T
    assert np.diff(shifts_x).tolist() == [-2] * 11 + [0] * 6
    assert not shifts_y.any()


def test_motion_estimate_ignores_noise_and_slows_the_clock_on_repeated_frames():
    frame = make_panning_frames(160, 96, 24)[0]
    noisy_frames = [
        frame + np.random.default_rng(seed).integers(2, size=frame.shape, dtype=np.uint8) for seed in range(6)
    ]
    shifts_y, shifts_x, grid_times = estimate_motion(noisy_frames + noisy_frames[-1:] * 6).T
    assert not shifts_y.any()
    assert not shifts_x.any()
    assert grid_times[5] > 0.8 * grid_times[-1]
