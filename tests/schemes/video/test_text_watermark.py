import io
import json
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    GOLDEN_DIRECTORY,
    compute_psnr,
    decode_audio,
    decode_frames,
    get_sample_video_path,
    load_sample_image,
    make_panning_frames,
    make_text_page,
    make_video,
    read_frame_times,
    render_frames,
    run_piped,
)

import stegacli
from stegacli import InputError, Key, Settings
from stegacli.coding.signature_grid import SIGNATURE_GRID_SHAPE, SIGNATURE_GRID_SIZE
from stegacli.coding.splines import project_onto_cells, synthesize_plane
from stegacli.crypto.keys import get_personal_key_path
from stegacli.schemes.fingerprint.statement import Receipt
from stegacli.schemes.video.text_watermark.code import VALUE_COUNT, SignatureCode
from stegacli.schemes.video.text_watermark.detector import SignatureDetector, SignatureSpan

KEY = Key(bytes(range(32)))
TEXT = "© 2027 Qx7/Zk9#Wp4!Studio&Co.Lv"  # These 32 bytes are incompressible.
FRAME_RATE = 25


@pytest.fixture(scope="module")
def signed_clip(tmp_path_factory):
    """The frames of a three-second clip before and after it is signed with TEXT."""
    directory = tmp_path_factory.mktemp("signed_clip")
    source_frames = decode_frames(get_sample_video_path("bikes.mp4"), 75)
    source_path = make_video(directory / "bikes.mkv", source_frames)
    with pytest.MonkeyPatch.context() as patch:
        # A fixed seed gives the receipt the same pattern in every run.
        patch.setattr(Receipt, "seed", bytes(32))
        result = stegacli.sign(source_path, TEXT, directory / "signed.mkv", key=KEY)
    return SimpleNamespace(
        source_frames=source_frames, signed_frames=decode_frames(result.output), result=result
    )


def encode_untagged_video(frames, codec="libx264", frame_rate=FRAME_RATE, **codec_options):
    """Encode with the BT.601 matrix and no color tags, as many converters do. Return the path."""
    height, width = frames[0].shape[:2]
    with av.open("copy.mkv", "w") as output:
        stream = output.add_stream(codec, frame_rate, {"crf": "28"} | codec_options)
        stream.codec_context.width = width
        stream.codec_context.height = height
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        output.mux(stream.encode(None))
    return "copy.mkv"


def resize_frames(frames, size):
    return [np.array(Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC)) for frame in frames]


def add_black_bars(frames, top=0, bottom=0, left=0, right=0):
    return [np.pad(frame, ((top, bottom), (left, right), (0, 0))) for frame in frames]


def detect_spans(frames):
    detector = SignatureDetector(KEY)
    for frame_index, frame in enumerate(frames):
        detector.process_frame(frame, frame_index / FRAME_RATE, (frame_index + 1) / FRAME_RATE)
    return detector.finalize_spans()


def detect_texts_in_frame(frame, key):
    """Return the texts in `frame`. A detector decodes its first frame at once, so it needs no finalizing."""
    detector = SignatureDetector(key)
    detector.process_frame(frame, 0, 1 / FRAME_RATE)
    return detector.texts


def test_psnr_of_signature_and_pattern_exceeds_44_db_and_is_reported_exactly(signed_clip):
    frame_pairs = zip(signed_clip.signed_frames, signed_clip.source_frames, strict=True)
    psnrs_db = [compute_psnr(signed_frame, source_frame) for signed_frame, source_frame in frame_pairs]
    assert len(TEXT.encode()) == 32
    assert min(psnrs_db) > 44.2
    assert np.mean(psnrs_db) > 44.5
    assert signed_clip.result.mark_psnr == pytest.approx(np.mean(psnrs_db), abs=0.01)


COPY_ENCODERS = {
    "h264": encode_untagged_video,
    "h265": lambda frames: encode_untagged_video(frames, "libx265", **{"x265-params": "log-level=none"}),
    "vp9": lambda frames: encode_untagged_video(frames, "libvpx-vp9", crf="38", b="0", **{"cpu-used": "5"}),
    "15 fps": lambda frames: encode_untagged_video(
        [frames[int(index * FRAME_RATE / 15)] for index in range(30)], frame_rate=15
    ),
    "letterboxed and resized": lambda frames: encode_untagged_video(
        resize_frames(add_black_bars(frames, top=44, bottom=44), (854, 480))
    ),
    "asymmetric bars": lambda frames: encode_untagged_video(add_black_bars(frames, left=30, right=70)),
}


@pytest.mark.parametrize("distortion", COPY_ENCODERS)
def test_signature_is_verified_from_two_seconds_of_a_copy(signed_clip, distortion):
    copy_path = COPY_ENCODERS[distortion](signed_clip.signed_frames[20:70])
    verification = stegacli.verify(copy_path, key=KEY)
    assert verification.verified is True
    assert verification.paired is False
    assert verification.signature == TEXT


def test_span_covers_exactly_the_signed_frames(signed_clip):
    frames = list(signed_clip.source_frames)
    frames[30:45] = signed_clip.signed_frames[30:45]
    assert detect_spans(frames) == [SignatureSpan(TEXT, 30 / FRAME_RATE, 45 / FRAME_RATE)]


def test_detector_has_no_false_positive_with_1000_random_keys(signed_clip):
    source_frames = resize_frames(signed_clip.source_frames[::8], (160, 96))
    signed_frames = resize_frames(signed_clip.signed_frames[::8], (160, 96))
    assert detect_spans(signed_frames[:1])
    assert detect_texts_in_frame(signed_frames[0], KEY) == [TEXT]
    generator = random.Random(0)
    for trial_index in range(1000):
        frames = signed_frames if trial_index % 2 else source_frames
        assert not detect_texts_in_frame(frames[trial_index % 9], Key(generator.randbytes(32)))


def test_unsigned_video_has_no_span(signed_clip):
    assert not detect_spans(signed_clip.source_frames)


def test_copying_the_perturbation_does_not_sign_another_video(signed_clip):
    target_frames = make_panning_frames(640, 272, 50)
    forged_frames = []
    for frame_index, target_frame in enumerate(target_frames):
        perturbation = (
            signed_clip.signed_frames[frame_index].astype(int) - signed_clip.source_frames[frame_index]
        )
        forged_frames.append((target_frame + perturbation).clip(0, 255).astype(np.uint8))
    assert not detect_spans(forged_frames)


def test_static_region_does_not_flicker_next_to_motion():
    scene = np.array(load_sample_image("chelsea.png", (320, 240))).clip(8, 247)
    generator = np.random.default_rng(0)
    frames = []
    for frame_index in range(20):
        frame = (scene + generator.normal(0, 1, scene.shape)).round().astype(np.uint8)
        left = 4 * frame_index
        frame[10:50, left : left + 30] = 240
        frames.append(frame)
    stegacli.sign(make_video("still.mkv", frames), TEXT, "signed.mkv", key=KEY)

    static_perturbation = (np.array(decode_frames("signed.mkv"), float) - frames)[:, 120:]
    block_means = static_perturbation.reshape(20, 15, 8, 40, 8, 3).mean((2, 4, 5))
    assert np.diff(block_means, axis=0).std() < 0.15 * block_means.std()


def test_letterbox_bars_stay_black_and_can_be_cropped():
    video_path = make_video("film.mkv", add_black_bars(make_panning_frames(320, 160, 4), top=40, bottom=40))
    signed_frames = decode_frames(stegacli.sign(video_path, TEXT, "signed.mkv", key=KEY).output)
    assert not np.array(signed_frames)[:, :40].any()
    cropped_frames = [frame[40:-40] for frame in signed_frames]
    assert detect_spans(cropped_frames)[0].text == TEXT


@pytest.mark.parametrize("gray_level", [0, 255])
def test_black_or_white_video_can_be_signed(gray_level):
    video_path = make_video("flat.mkv", [np.full((180, 320, 3), gray_level, np.uint8)] * 3)
    signed_path = stegacli.sign(video_path, "mine", "a.mp4", key=KEY).output
    assert stegacli.verify(signed_path, key=KEY).signature == "mine"


@pytest.mark.parametrize(("output_path", "expected_signature"), [("a.mp4", "mine"), ("a.mkv", None)])
def test_white_background_of_a_slide_stays_white(output_path, expected_signature):
    slide = np.full((360, 640, 3), 255, np.uint8)
    slide[:180] = make_text_page((640, 180))
    (signed_copy,) = stegacli.sign(make_video("slide.mkv", [slide] * 10), "mine", output_path, key=KEY).copies
    assert np.array(decode_frames(output_path))[:, 200:].min() >= 253
    assert signed_copy.signature == expected_signature
    verification = stegacli.verify(output_path, key=KEY)
    assert verification.verified is True
    assert verification.signature == expected_signature


def test_signing_preserves_audio_timestamps_and_orientation():
    def set_rotation(_, stream):
        stream.set_display_rotation(90)

    frames = make_panning_frames(320, 180, 6)
    timestamps_ms = [0, 33, 100, 110, 500, 540]
    make_video("in.mp4", frames, "libx264", "yuv420p", timestamps_ms, ["aac"], set_rotation)
    stegacli.sign("in.mp4", "mine", key=KEY)
    assert read_frame_times("in.signed.mp4") == pytest.approx(np.array(timestamps_ms) / 1000)
    assert np.array_equal(decode_audio("in.signed.mp4")[:, :20000], decode_audio("in.mp4")[:, :20000])
    assert compute_psnr(decode_frames("in.signed.mp4")[0], np.rot90(frames[0])) > 31


def test_cli_signs_and_verifies_with_personal_exported_and_wrong_keys(job, cli):
    assert cli("verify", job.video).code == 1
    assert not get_personal_key_path().exists()

    assert cli("sign", job.video, "--text", "Zoe\u0308\x1b[2J", "-o", "out.mp4").code == 0
    result = cli("verify", "out.mp4")
    assert result.code == 0
    assert "Signed: Zoë\\x1b[2J\nFrom 0:00.00 to 0:00.48." in result.out
    assert "Traced to the signed copy of video.mkv" in result.out

    cli("key", "export", "--for", "signatures", "-o", "checker.key")
    assert json.loads(cli("verify", "out.mp4", "--key", "checker.key", "--json").out)["signature"]
    assert "does not show who made the video first" in cli("verify", "out.mp4", "--key", "checker.key").out

    Key.new().save("other.key")
    for result in (cli("verify", "out.mp4", "--key", "other.key"), cli("verify", job.video)):
        assert result.code == 1
        assert result.out == ""


def test_signing_from_stdin_to_stdout_preserves_audio(job):
    signed_bytes = run_piped(job.video.read_bytes(), "sign", "-", "--text", "a", "-o", "-")
    with av.open(io.BytesIO(signed_bytes)) as container:
        sample_count = sum(frame.samples for frame in container.decode(audio=0))
    assert sample_count >= 48000 * 12 / FRAME_RATE


def test_signing_does_not_import_torch(job):
    script = "import sys, stegacli; stegacli.sign(sys.argv[1], 'a', 'a.mp4'); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script, job.video], capture_output=True, check=True)
    assert b"torch" not in process.stdout.split()


def test_model_signature_is_in_every_rendering(job):
    result = stegacli.embed(job.clean, sign=TEXT, key=KEY)
    assert result.decoder is None
    assert result.signature == TEXT
    assert list(Path().iterdir()) == [Path("model.safetensors")]
    assert compute_psnr(render_frames("model.safetensors"), render_frames(job.clean)) > 44.5

    stegacli.render("model.safetensors", "out.mp4")
    stegacli.render("model.safetensors", "frames")
    for carrier_path in ("model.safetensors", "out.mp4", "frames", "frames/frame-000003.png"):
        verification = stegacli.verify(carrier_path, key=KEY)
        assert verification.signature == TEXT
        assert [trace.text for trace in verification.traces] == [TEXT]
    assert not stegacli.verify(job.clean, key=KEY).verified


def test_stale_decoder_fails_verification_only_if_it_is_named(job):
    stegacli.embed(job.model, attach=job.images / "logo.png", key=KEY)
    stegacli.embed(job.clean, sign=TEXT, key=KEY, force=True)
    assert stegacli.verify("model.safetensors", key=KEY).verified
    assert not stegacli.verify("model.safetensors", key=KEY, decoder="model.decoder.safetensors").verified


def test_residual_layer_does_not_cancel_the_signature(job):
    stegacli.fit(job.video, "clean.safetensors", settings=Settings(epochs=2), detail_depth=12)
    stegacli.embed("clean.safetensors", sign=TEXT, key=KEY)
    assert compute_psnr(render_frames("model.safetensors"), render_frames("clean.safetensors")) > 44.3


def test_model_signature_survives_fine_tuning_without_the_key(job):
    stegacli.embed(job.clean, (), "signed.safetensors", sign=TEXT, key=KEY)
    stegacli.embed("signed.safetensors", job.images, source=job.video, settings=Settings(epochs=10))
    assert stegacli.verify("model.safetensors", key=KEY).signature == TEXT


def test_model_signature_is_replaced_only_with_discard(job):
    stegacli.embed(job.clean, (), "signed.safetensors", sign="first", key=KEY)
    with pytest.raises(InputError, match='would lose its signature "first"'):
        stegacli.embed("signed.safetensors", sign=TEXT, key=KEY)
    stegacli.embed("signed.safetensors", sign=TEXT, key=KEY, discard=True)
    assert [span.text for span in stegacli.verify("model.safetensors", key=KEY).spans] == [TEXT]
    assert compute_psnr(render_frames("model.safetensors"), render_frames(job.clean)) > 44.5


@pytest.mark.parametrize("name", ["v1.signed.mp4", "v1.signed.safetensors", "v1.int8.safetensors"])
def test_version_1_signature_is_readable(name):
    key = Key.load(GOLDEN_DIRECTORY / "v1.key")
    assert stegacli.verify(GOLDEN_DIRECTORY / name, key=key).signature == "© golden"


@given(width=st.integers(96, 900), height=st.integers(96, 900), seed=st.integers(0, 99))
def test_displacements_round_trip_through_a_frame_of_any_size(width, height, seed):
    code = SignatureCode(KEY)
    box = (0, 0, width, height)
    displacements = np.random.default_rng(seed).uniform(-0.5, 0.5, VALUE_COUNT).astype(np.float32)
    mark_cells = code.synthesize_cells(displacements)
    assert mark_cells.shape == (SIGNATURE_GRID_SIZE, SIGNATURE_GRID_SIZE)
    luma = 100 + synthesize_plane(mark_cells, (height, width), box)
    positions = code.project_cells(project_onto_cells(luma, box, SIGNATURE_GRID_SHAPE))
    assert np.std(positions - displacements) < 0.07
