"""Runs the selected suites, and writes their results and plots."""

import json
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import torch

from stegacli.benchmark import device as device_suite
from stegacli.benchmark import paper, receipts, speed, upload, video
from stegacli.benchmark.context import BenchmarkContext, locate_sample_images
from stegacli.benchmark.covert import suite as covert
from stegacli.benchmark.image import suite as image
from stegacli.benchmark.plots import render_chart
from stegacli.benchmark.published import PUBLISHED_TABLES
from stegacli.benchmark.tables import Table
from stegacli.calls import wrap_api_call
from stegacli.errors import InputError
from stegacli.files.inputs import STDIO_PATH, Input, PathLike, to_path_list
from stegacli.files.outputs import Output
from stegacli.files.suffixes import check_directory_name
from stegacli.files.transaction import write_outputs
from stegacli.media.image.directories import list_image_paths
from stegacli.media.image.image_io import is_still_image, read_image_metadata
from stegacli.media.video.reader import open_video
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.settings import Settings
from stegacli.training.devices import get_fast_dtype, select_device


@dataclass(frozen=True)
class Suite:
    run: Callable[[BenchmarkContext], Iterable[Table]]
    time_weight: float  # The remaining time is divided among the remaining suites by this weight.
    chart_names: tuple[str, ...] = ()  # Declared so that the plots' paths are checked before any work.


# Suites run in this order. The speed suite is first because its commands have no time limit.
SUITES = {
    "speed": Suite(speed.run_suite, 1.0, ("networks", "commands")),
    "image": Suite(image.run_suite, 0.9, ("capacity", "accuracy", "exact", "chains", "edits")),
    "video": Suite(video.run_suite, 1.2, ("time", "rates", "sizes", "survival")),
    "paper": Suite(paper.run_suite, 1.0, ("low-bits", "steganerv", "losses")),
    "upload": Suite(upload.run_suite, 1.0),
    "receipts": Suite(receipts.run_suite, 1.0),
    "covert": Suite(covert.run_suite, 1.0, ("payloads",)),
    "device": Suite(device_suite.run_suite, 1.0),
}
DEFAULT_SUITE_NAMES = ("speed", "image", "video", "paper")
DEFAULT_SECONDS = 240.0  # The last steps overrun the deadline, and a run must end within five minutes.
MIN_INPUT_SIDE = 32
RESULTS_FILENAME = "results.json"


@dataclass(frozen=True)
class BenchmarkResult:
    folder: Path
    machine: dict[str, str]
    seconds: float
    measured: list[Table]
    published: list[Table]


@wrap_api_call
def run_benchmark(
    suites: str | Sequence[str] = (),
    files: PathLike | Sequence[PathLike] = (),
    output: PathLike = "benchmark",
    *,
    full: bool = False,
    validation: PathLike | None = None,
    seconds: float | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> BenchmarkResult:
    """Run `suites`, by default `speed`, `image`, `video` and `paper`, and write the results to `output`.

    `files` may contain one video, images and directories of images. Samples replace a missing video or
    missing images. The paper suite evaluates its image models on the directory `validation`.
    """
    start_time = time.monotonic()
    torch_device = select_device(device)
    suite_names = _select_suites(suites)
    if os.fspath(output) == STDIO_PATH:
        raise InputError(
            "-o is stdout, but the results are several files", "Name a directory, and add --json for stdout."
        )
    deadline = _compute_deadline(start_time, seconds, full)
    input_video, input_images = _classify_inputs(to_path_list(files), progress)
    if validation is not None:
        # Reject an invalid directory now, since the paper suite may not read it for an hour.
        list_image_paths(Input.from_source(validation).path, NO_PROGRESS)
    check_directory_name(output)
    output_directory = Path(output)
    outputs = {
        filename: Output.from_destination(output_directory / filename, force)
        for filename in _list_output_filenames(suite_names)
    }

    with tempfile.TemporaryDirectory(prefix="stegacli-") as scratch_directory:
        context = BenchmarkContext(
            video=input_video,
            images=input_images,
            is_full=full,
            device=torch_device,
            scratch_directory=Path(scratch_directory),
            progress=progress,
            deadline=deadline,
            validation_directory=validation,
        )
        tables = _run_suites(context, suite_names)

    contents = {
        outputs[f"{table.name}.png"]: render_chart(table, table.chart) for table in tables if table.chart
    }
    result = BenchmarkResult(
        folder=output_directory,
        machine=_describe_machine(torch_device),
        seconds=time.monotonic() - start_time,
        measured=tables,
        published=[table for name in suite_names for table in PUBLISHED_TABLES.get(name, [])],
    )
    contents[outputs[RESULTS_FILENAME]] = json.dumps(asdict(result), default=str, indent=2).encode()
    write_outputs(contents)
    return result


def _select_suites(suites: str | Sequence[str]) -> list[str]:
    """Return the names of the suites to run, in execution order."""
    requested_names = [suites] if isinstance(suites, str) else suites
    unknown_names = set(requested_names) - SUITES.keys()
    if unknown_names:
        raise InputError(f"there is no suite {min(unknown_names)}", f"Use one of: {', '.join(SUITES)}.")
    return [name for name in SUITES if name in (requested_names or DEFAULT_SUITE_NAMES)]


def _compute_deadline(start_time: float, seconds: float | None, is_full: bool) -> float | None:
    if seconds is not None:
        Settings(seconds=seconds)  # Raises InputError unless `seconds` is positive and finite.
        return start_time + seconds
    return None if is_full else start_time + DEFAULT_SECONDS


def _classify_inputs(paths: Sequence[PathLike], progress: Progress) -> tuple[Input | None, list[Input]]:
    """Return the video among `paths`, if any, and the images, or else the sample images."""
    videos: list[Input] = []
    images: list[Input] = []
    for source in map(Input.from_source, paths):
        if source.is_directory:
            images += map(Input.from_source, list_image_paths(source.path, progress))
        elif is_still_image(source):
            images.append(source)
        else:
            videos.append(source)
    sizes = [open_video(source, progress).metadata.size for source in videos]
    sizes += [read_image_metadata(source).size for source in images]
    if len(videos) > 1:
        raise InputError(f"{videos[1]}: is a second video; expected at most 1", "Give one at a time.")
    for source, (width, height) in zip(videos + images, sizes, strict=True):
        if min(width, height) < MIN_INPUT_SIDE:
            raise InputError(
                f"{source}: is {width}×{height}, with a side under {MIN_INPUT_SIDE} pixels", "Leave it out."
            )
    input_video = videos[0] if videos else None
    return input_video, images or locate_sample_images()


def _list_output_filenames(suite_names: list[str]) -> list[str]:
    filenames = [RESULTS_FILENAME]
    for suite_name in suite_names:
        filenames += [f"{suite_name}-{chart_name}.png" for chart_name in SUITES[suite_name].chart_names]
    return filenames


def _run_suites(context: BenchmarkContext, suite_names: list[str]) -> list[Table]:
    tables: list[Table] = []
    for index, name in enumerate(suite_names):
        context.progress.note(f"Running the {name} suite ({index + 1} of {len(suite_names)}).")
        suite = SUITES[name]
        remaining_weight = sum(SUITES[remaining_name].time_weight for remaining_name in suite_names[index:])
        tables += suite.run(context.allocate_time(suite.time_weight / remaining_weight))
    return tables


def _describe_machine(device: torch.device) -> dict[str, str]:
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": f"{processor}, {torch.get_num_threads()} threads",
        "training": str(get_fast_dtype(device)).removeprefix("torch."),
        "system": platform.system(),
        "torch": torch.__version__,
        "stegacli": metadata.version("stegacli"),
    }
