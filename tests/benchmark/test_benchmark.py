import json
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import NoteRecorder, load_sample_image, make_panning_frames, make_video, read_pixels

import stegacli
from stegacli.benchmark import paper, speed, video
from stegacli.benchmark.context import BenchmarkContext
from stegacli.benchmark.covert import methods as covert_methods
from stegacli.benchmark.covert import suite as covert_suite
from stegacli.benchmark.image import suite as image_suite
from stegacli.benchmark.image.edits import EDIT_CHAINS, measure_robustness
from stegacli.benchmark.image.watermarkers import list_capacity_cases, list_chain_cases, list_edit_cases
from stegacli.crypto.keys import get_personal_key_path
from stegacli.files.inputs import Input


class FakeBlindWatermark:
    """The interface of blind_watermark.WaterMark, implemented by least significant bit replacement."""

    def read_img(self, img):
        self.cover = img

    def read_wm(self, bits, mode):
        self.bits = bits

    def embed(self):
        return self.cover & 0xFE | np.resize(self.bits, self.cover.shape)

    def extract(self, embed_img, wm_shape, mode):
        return embed_img.ravel()[:wm_shape] & 1


def install_fake_module(monkeypatch, name, **attributes):
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **attributes))


def run_suite(*arguments, **options):
    """Run a benchmark, and return the rows of each measured table by its name."""
    result = stegacli.run_benchmark(*arguments, **options)
    return {table.name: table.rows for table in result.measured}


def index_by_tool_and_bits(rows):
    return {(row["tool"], row["bits"]): row for row in rows}


def list_reduced_capacity_cases(context):
    """Return only the cases whose results are compared, and one case of --survive none."""
    bit_counts = {"stegacli": (256, 2048), "stegacli none": (32_768,), "blind-watermark": (256,)}
    cases = [case for case in list_capacity_cases(context) if case.name in bit_counts]
    for case in cases:
        assert set(bit_counts[case.name]) <= set(case.bit_counts)
    return [replace(case, bit_counts=bit_counts[case.name]) for case in cases]


def list_reduced_covert_methods(context):
    """Yield the pixel methods at one rate. Syndrome-trellis coding is slow, so it runs only in colour."""
    for method in covert_methods.list_methods(context):
        if method.name == "LSB matching" or (method.name, method.domain) == ("stegacli", "colour"):
            yield replace(method, rates=(0.4,))


def test_video_suite_measures_user_files_and_writes_results(cli, monkeypatch):
    monkeypatch.setattr(video, "HIDDEN_IMAGE_SIDES", (24, 100, 1088))
    # The filename would be markup to rich, and invalid mathtext to matplotlib.
    video_path = make_video("[red]$x^$.mkv", make_panning_frames(160, 96, 4))
    load_sample_image("chelsea.png", (90, 60)).save("cat.png")
    result = cli("benchmark", "video", video_path, "cat.png", "--time", "8s")
    assert result.code == 0
    for fragment in (video_path, "Measured: What the", "Published, not measured here"):
        assert fragment in result.out

    saved_results = json.loads(Path("benchmark/results.json").read_text())
    assert [table["name"] for table in saved_results["published"]] == ["steganerv-sizes"]
    time_rows, rate_rows, size_rows, robustness_rows = (table["rows"] for table in saved_results["measured"])
    assert [row["codec"] for row in rate_rows] == ["stegacli"] * 2 + ["x264"] * 3 + ["x265"] * 3
    assert rate_rows[0]["bits_a_pixel"] < rate_rows[1]["bits_a_pixel"] / 3
    assert rate_rows[2]["psnr"] > rate_rows[4]["psnr"]
    assert time_rows[-1]["video_psnr"] == size_rows[0]["clean_psnr"]
    assert [(row["pictures"], row.get("revealed")) for row in size_rows] == [(4, 4), (1, 1), (0, None)]
    assert robustness_rows[0]["hidden_psnr"] == size_rows[0]["hidden_psnr"]
    assert robustness_rows[0]["hidden_psnr"] > robustness_rows[1]["hidden_psnr"] > 30
    assert robustness_rows[-1]["revealed"] == 0
    for table in saved_results["measured"]:
        assert read_pixels(f"benchmark/{table['name']}.png").std() > 10
    assert "already exists" in cli("benchmark", "video").err


def test_image_suite_measures_third_party_tool_and_lpips(monkeypatch, tmp_path):
    banner = SimpleNamespace(close=lambda: None)
    install_fake_module(monkeypatch, "blind_watermark", WaterMark=FakeBlindWatermark, bw_notes=banner)
    install_fake_module(monkeypatch, "lpips", LPIPS=lambda **_: torch.nn.functional.l1_loss)
    monkeypatch.setattr(image_suite, "EDIT_CHAINS", {name: EDIT_CHAINS[name] for name in ("crop", "mirror")})
    monkeypatch.setattr(image_suite, "list_capacity_cases", list_reduced_capacity_cases)
    monkeypatch.setattr(image_suite, "list_chain_cases", lambda context: list_chain_cases(context)[:1])
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    Path("checkpoints").mkdir()
    Path("checkpoints", image_suite.ALEXNET_CHECKPOINT_NAME).touch()

    tables = run_suite("image", seconds=1)
    quality = index_by_tool_and_bits(tables["image-capacity"])
    accuracy = index_by_tool_and_bits(tables["image-accuracy"])
    exact_counts = index_by_tool_and_bits(tables["image-exact"])
    stegacli_case = ("stegacli", 256)
    lsb_case = ("blind-watermark", 256)
    assert quality[lsb_case]["psnr"] == pytest.approx(51.1, abs=0.3)
    assert 0 < quality[stegacli_case]["lpips"] < quality["stegacli", 2048]["lpips"]
    assert exact_counts[lsb_case]["clean"] == 1
    assert exact_counts[lsb_case]["jpeg_50"] == 0
    assert exact_counts[stegacli_case]["jpeg_50"] == 1
    assert accuracy[lsb_case]["jpeg_50"] < 65
    assert 85 < accuracy[stegacli_case]["jpeg_50"] < accuracy[stegacli_case]["clean"]
    assert not get_personal_key_path().exists()
    assert tables["image-chains"][0]["jpeg_75_jpeg_60"] == 1
    edit_counts = {row["tool"]: (row["crop"], row["mirror"]) for row in tables["image-edits"]}
    assert edit_counts == {"stegacli crop": (1, 1), "stegacli": (0, 1), "blind-watermark": (0, 0)}


def test_edit_trials_skip_cover_that_is_too_small():
    load_sample_image("chelsea.png", (200, 150)).save("small.png")
    notes = NoteRecorder()
    context = BenchmarkContext(
        video=None,
        images=[Input(Path("small.png"))],
        is_full=False,
        device=torch.device("cpu"),
        scratch_directory=Path(),
        progress=notes,
    )
    table = measure_robustness(context, "image-edits", "", list_edit_cases(context), EDIT_CHAINS)
    assert {row["crop"] for row in table.rows} == {None}
    assert "too small" in notes[0]


def test_paper_suite_measures_every_variant_and_loss(monkeypatch):
    scale = replace(paper.QUICK_SCALE, frame_count=2, max_frame_side=44, parameter_count=30_000)
    monkeypatch.setattr(paper, "QUICK_SCALE", scale)
    tables = run_suite("paper", seconds=8)
    assert [row["bits_right"] for row in tables["paper-low-bits"]] == pytest.approx([100, 50], abs=3)
    assert [row["variant"] for row in tables["paper-steganerv"]] == list(paper.ABLATION_VARIANTS)
    assert len({row["video_psnr"] for row in tables["paper-steganerv"]}) > 3
    assert [row["loss"] for row in tables["paper-losses"]] == ["metameric", "mse"]
    assert all(row["steps"] > 0 for row in tables["paper-losses"])


def test_device_suite_times_every_job(cli):
    """`make gpu-check` runs this suite on a GPU."""
    result = cli("benchmark", "device", "--device", "cpu", "--time", "4s", "--json")
    (table,) = json.loads(result.out)["measured"]
    rows = table["rows"]
    assert [row["job"].partition(",")[0] for row in rows] == [
        "fit to 35 dB",
        "fit to 35 dB",
        "embed",
        "reveal",
        "render",
        "image-embed",
        "a step of StegaNeRV",
        "a step of StegaNeRV",
        "a step of foveated model",
        "a step of foveated model",
    ]
    for row in rows[:2]:
        assert ("not reached" in row["job"]) == (row["psnr"] < 35)
    assert all(row["seconds"] > 0 for row in rows)
    assert not get_personal_key_path().exists()


def test_speed_suite_times_networks_and_successful_commands(job, monkeypatch):
    monkeypatch.setattr(speed, "MEDIA_COMMANDS", ("sign video.mkv --text a", "image-reveal photo.jpg"))
    monkeypatch.setattr(speed, "LARGE_COVER_SIZE", (400, 300))
    tables = run_suite("speed", job.video, seconds=60)
    fast_row, paper_row = tables["speed-networks"]
    assert fast_row["step_speed-up"] == paper_row["step_seconds"] / fast_row["step_seconds"]
    rows_by_command = {row["command"]: row for row in tables["speed-commands"]}
    assert rows_by_command["sign video.mkv --text a"]["large_seconds"] > 0
    # photo.jpg is unmarked, so image-reveal fails.
    assert rows_by_command["image-reveal photo.jpg"]["small_seconds"] is None
    assert not get_personal_key_path().exists()


def test_covert_suite_detects_lsb_matching_more_reliably_than_stegacli(monkeypatch):
    monkeypatch.setattr(covert_suite, "TILE_SIDE", 64)
    monkeypatch.setattr(covert_suite, "QUICK_COVER_COUNT", 96)
    monkeypatch.setattr(covert_suite, "list_methods", list_reduced_covert_methods)
    names = ["astronaut.png", "chelsea.png", "coffee.png", "camera.png", "coins.png", "motorcycle_left.png"]
    for name in names:
        load_sample_image(name, (256, 256)).save(name)
    rows = run_suite("covert", names)["covert-payloads"]
    auc_by_method = {row["method"]: row["colour"] for row in rows if row["colour"]}
    assert auc_by_method["LSB matching"] > 0.7
    assert auc_by_method["LSB matching"] > auc_by_method["stegacli"] + 0.1
