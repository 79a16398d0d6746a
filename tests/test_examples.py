import os
import subprocess
import sys
from pathlib import Path

from support import compute_psnr, load_sample_image, make_panning_frames, make_video, read_pixels

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"


def run_example(*command):
    """Run `command` with this interpreter's scripts first on PATH, and return its stdout."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(command, env=os.environ | {"PATH": search_path}, text=True)


def test_ownership_example_signs_video_and_reveals_logo_from_one_frame():
    load_sample_image("logo.png", (24, 24)).save("logo.png")
    video_path = make_video("video.mkv", make_panning_frames(192, 128, 4))
    output = run_example(EXAMPLES_DIRECTORY / "ownership.sh", video_path, "logo.png", "--epochs", "20")
    assert "Signed: © 2027 Example Studio" in output
    (revealed_path,) = Path("from-one-frame").iterdir()
    assert compute_psnr(read_pixels(revealed_path), read_pixels("logo.png")) > 36
    assert not Path("from-clean").exists()


def test_pipeline_example_transfers_directory():
    load_sample_image("coffee.png", (128, 128)).save("cover.png")
    Path("notes").mkdir()
    Path("notes/today.txt").write_text("Nothing to see.")
    run_example(EXAMPLES_DIRECTORY / "pipeline.sh", "cover.png", "notes")
    assert Path("received/today.txt").read_text() == "Nothing to see."


def test_tracing_example_identifies_recipient():
    load_sample_image("coffee.png", (450, 300)).save("cover.png")
    output = run_example(sys.executable, EXAMPLES_DIRECTORY / "tracing.py", "cover.png")
    assert output.endswith("the copy for the printer\n")
