import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import (
    assert_input_error,
    decode_frames,
    get_sample_video_path,
    load_sample_image,
    make_video,
    run_in_terminal,
    run_piped,
)

from stegacli.cli.options import parse_size, parse_time


def run_with_json(cli, *arguments):
    return json.loads(cli(*arguments, "--json").out)


def test_embed_reveal_and_verify_print_plan_and_summaries(job, cli):
    result = cli("embed", job.video, "--hide", job.images, "--epochs", 1)
    assert result.code == 0
    for fragment in ("12 frames of 176×144", "of the capacity", "Time"):
        assert fragment in result.err
    assert "Keep model.decoder.safetensors secret" in result.out
    assert cli("reveal", "model.safetensors").out == "Revealed 4 images to revealed.\n"
    assert "cat [bold]é.png" in cli("verify", "model.safetensors", "--against", job.images).out


def test_json_output_has_documented_keys(job, cli):
    fit_result = run_with_json(
        cli, "fit", job.video, "--time", "1s", "--size", "100k", "-o", "clean.safetensors"
    )
    assert fit_result.keys() >= {"video_psnr", "parameters", "seconds"}
    assert 90_000 < fit_result["parameters"] <= 100_000

    image_paths = sorted(job.images.glob("*.png"))
    embed_result = run_with_json(cli, "embed", "clean.safetensors", "--hide", *image_paths, "--epochs", 1)
    assert embed_result.keys() >= fit_result.keys() | {"clean_psnr", "hidden_psnr"}
    assert run_with_json(cli, "reveal", "model.safetensors")["pictures"] == ["astronaut.png", "logo.png"]

    verify_result = run_with_json(cli, "verify", "model.safetensors")
    assert verify_result["verified"] is True
    assert verify_result["paired"] is True
    assert verify_result["signature"] is None
    assert run_with_json(cli, "verify", "clean.safetensors")["verified"] is False

    assert run_with_json(cli, "render", "model.safetensors")["output"] == "model.mkv"
    paths = [job.video, job.model, job.decoder, image_paths[0]]
    kinds = [run_with_json(cli, "info", path)["kind"] for path in paths]
    assert kinds == ["video", "model", "decoder", "picture"]


def test_video_model_and_images_round_trip_through_pipes(job, tmp_path_factory):
    frames = decode_frames(job.video)
    video_path = make_video(tmp_path_factory.mktemp("input") / "video.mp4", frames, "libx264", "yuv420p")
    embed_options = ["--hide", job.images, "--epochs", 1, "--decoder", "key"]
    model_bytes = run_piped(video_path.read_bytes(), "embed", "-", *embed_options, "-o", "-")
    rendered_bytes = run_piped(model_bytes, "render", "-", "-o", "-")
    archive_bytes = run_piped(rendered_bytes, "reveal", "-", "--decoder", "key", "-o", "-")
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        assert archive.getnames() == list(job.originals)
    assert list(Path().iterdir()) == [Path("key")]
    Path("out.mkv").write_bytes(rendered_bytes)
    assert len(decode_frames("out.mkv")) == len(frames)


def test_terminal_gets_progress_bars_and_no_binary_output(job):
    exit_code, output = run_in_terminal("fit", job.video, "--epochs", 2, "--size", "60k")
    assert exit_code == 0
    assert "Fitting the video" in output
    exit_code, output = run_in_terminal("render", job.model, "-o", "-")
    assert exit_code == 2
    assert "stdout is a terminal" in output


def test_help_hides_flag_types_and_imports_no_heavy_library():
    script = "import sys, stegacli.cli.app as app; app.run_cli(['embed', '--help']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "Usage" in output
    option_panels = output.partition("╯")[2].rpartition("╯")[0]
    assert "bool" not in option_panels
    assert not {"torch", "av", "numpy"} & set(output.split())


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("embed gone.mp4 --hide images", "gone.mp4: No such file"),
        ("embed empty.mp4 --hide images", "empty.mp4: is empty"),
        ("embed cut.mp4 --hide images", "cut.mp4: is cut off"),
        ("embed text.mp4 --hide images", "text.mp4: is not a video"),
        ("embed images/logo.png --hide images", "logo.png: is not a video"),
        ("embed text.safetensors --hide images", "text.safetensors: is not a file made by stegacli"),
        ("embed video.mkv --hide bare", "bare: holds no images"),
        ("embed video.mkv --hide text.mp4", "text.mp4: is not a video"),
        ("embed video.mkv --hide images cut.png", "cut.png: is a damaged image"),
        ("embed video.mkv --hide images -o taken.safetensors", "taken.decoder.safetensors: already exists"),
        ("embed video.mkv --hide images -o x --decoder ./x", "both model and decoder"),
        ("embed video.mkv --hide images -o -", "the decoder has no default path"),
        ("embed video.mkv", "nothing to embed"),
        ("embed video.mkv --sign a --public", "anyone could forge"),
        ("embed video.mkv --sign ééééééééééééééééé", "takes 34 bytes"),
        ("embed video.mkv --attach gone.pdf", "gone.pdf: No such file"),
        ("embed video.mkv --attach text.mp4 text.mp4", "two attachments have this name"),
        ("embed video.mkv --attach text.mp4 --precision int8", "capacity for 0 bytes in int8"),
        ("embed video.mkv --attach text.mp4 --hide images cut.png", "belongs to no option"),
        ("embed video.mkv --hide images --mask none", "Add --preset paper"),
        ("embed video.mkv --hide images --preset paper --alpha 0", "--alpha is 0"),
        ("fit video.mkv --size S", "original NeRV"),
        ("fit video.mkv --precision int4", "--precision int4 is unknown"),
        ("sign video.mkv --text a --public", "anyone could forge"),
        ("sign video.mkv --text=", "signature is empty"),
        ("sign video.mkv --text a -o a.avi", "cannot write .avi"),
        ("sign video.mkv --text a -o video.mkv --force", "is also an input"),
        ("sign images --text a", "astronaut.png: it is too small"),
        ("sign cut.mp4 --text a", "cut.mp4: is cut off"),
        ("benchmark vidoe", "vidoe: No such file"),
        ("benchmark video video.mkv video.mkv", "second video"),
        ("benchmark image images", "a side under 32"),
        ("fit video.mkv -o video.mkv --force", "would be a model, and not a .mkv file"),
        ("fit video.mkv -o text.mp4/model", "cannot write"),
        ("fit video.mkv -o - --json", "both write to stdout"),
        ("fit video.mkv --size 10", "too small"),
        ("fit video.mkv --size 900M", "over the limit"),
        ("fit video.mkv --size big", "not a size"),
        ("fit video.mkv --time soon", "not a time"),
        ("fit video.mkv --epochs 0", "--epochs is 0"),
        ("fit video.mkv --epochs 1 --time 5", "--epochs conflicts with --time"),
        ("fit video.mkv --device cuda:99", "not available"),
        ("render video.mkv", "video.mkv: is not a file made by stegacli"),
        ("reveal text.mp4", "text.mp4: is not a video"),
        ("info text.mp4", "text.mp4: is not a video"),
    ],
)
def test_invalid_input_reports_one_error_before_training(job, cli, command_line, expected_message):
    shutil.copy(job.video, "video.mkv")
    shutil.copytree(job.images, "images")
    Path("bare").mkdir()
    Path("empty.mp4").touch()
    Path("cut.mp4").write_bytes(get_sample_video_path("bikes.mp4").read_bytes()[:200_000])
    Path("cut.png").write_bytes(Path("images/astronaut.png").read_bytes()[:500])
    for name in ("text.mp4", "text.safetensors", "taken.decoder.safetensors"):
        Path(name).write_text("These are words.")
    assert_input_error(cli, command_line.split(), expected_message)


def test_existing_output_is_replaced_only_with_force(job, cli):
    Path("revealed").mkdir()
    Path("revealed/logo.png").write_text("existing")
    assert cli("reveal", job.model).code == 2
    assert [path.read_text() for path in Path("revealed").iterdir()] == ["existing"]
    assert cli("reveal", job.model, "--force").code == 0
    assert Path("revealed/logo.png").read_bytes().startswith(b"\x89PNG")


def test_filename_control_codes_never_reach_terminal(job, cli):
    filename = "\x1b[2J\n.png"
    assert "\x1b" not in cli("info", filename).err
    load_sample_image("chelsea.png", (9, 9)).save(filename)
    cli("embed", job.clean, "--hide", filename, "--epochs", 1)
    assert run_with_json(cli, "reveal", "model.safetensors")["pictures"] == ["_[2J_.png"]


def test_size_and_time_parsers_accept_units():
    assert [parse_size(text) for text in ("3M", "0.5m", "750K", "1200")] == [3e6, 5e5, 75e4, 1200]
    assert [parse_time(text) for text in ("90", "90s", "5m", "1.5 min", "1h30m")] == [90, 90, 300, 90, 5400]
