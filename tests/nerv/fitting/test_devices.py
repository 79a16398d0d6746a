"""Device selection, and the code paths for GPUs. Most of these tests simulate a GPU on the CPU."""

import gc
import io
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import (
    assert_input_error,
    load_sample_image,
    make_panning_frames,
    make_video,
    measure_rendered_psnr,
)
from torch.utils._python_dispatch import TorchDispatchMode

import stegacli
from stegacli import Progress, Settings
from stegacli.nerv.fitting import workers
from stegacli.nerv.fitting.grid_fitter import GridFitter
from stegacli.nerv.fitting.objectives import ERROR_FLOOR
from stegacli.nerv.fitting.segment_fitting import SegmentJob, fit_segment
from stegacli.nerv.sizing import choose_grid_shape
from stegacli.schemes.model import presets
from stegacli.training import cuda_graph
from stegacli.training.checkpoints import CheckpointFile
from stegacli.training.devices import select_device, use_full_precision
from stegacli.training.resizing import resize_planes

CPU = torch.device("cpu")
SHAPE = choose_grid_shape((70, 44), 5, 60_000)
FRAMES = make_panning_frames(70, 44, 5)
SETTINGS = Settings(size=150_000, epochs=20, segment=4, device="cpu")
GPU_DEVICES = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS")),
]
HAS_GPU = torch.backends.mps.is_available() or torch.cuda.is_available()


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operator_names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.operator_names.add(str(operator))
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("cache_frames", [False, True])
def test_training_step_stays_on_its_device_and_never_synchronizes(cache_frames):
    """Tensors on the meta device have no values, so reading one would raise an error."""
    fitter = GridFitter(SHAPE, FRAMES, torch.device("meta"), cache_frames)
    assert fitter.compute_step([0, 3]).error.is_meta
    fitter.optimizers[0].step()
    assert all(weight.grad.is_meta for weight in fitter.network.parameters())


def test_batch_gradients_match_autograd_on_the_mean_log_error(monkeypatch):
    monkeypatch.setattr("stegacli.nerv.fitting.grid_fitter.ROBUST_LOSS_EXPONENT", 0)
    # With no CPU capabilities, the step runs in float32.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    frames = make_panning_frames(64, 48, 5)
    frames[3] = frames[3] // 4
    frame_indices = [0, 3]
    fitter = GridFitter(choose_grid_shape((64, 48), 5, 60_000), frames, CPU, cache_frames=True)
    weights = []
    for optimizer in fitter.optimizers:
        weights += optimizer.param_groups[0]["params"]
    errors = []
    for index in frame_indices:
        residual = 256 * fitter.network(index) + 128 - torch.tensor(frames[index])
        errors.append(residual.square().mean())
    loss = (torch.stack(errors) + ERROR_FLOOR).log().mean()
    expected_gradients = torch.autograd.grad(loss, weights, allow_unused=True)

    fitter.compute_step(frame_indices)

    for weight, expected_gradient in zip(weights, expected_gradients, strict=True):
        torch.testing.assert_close(weight.grad, expected_gradient, rtol=1e-3, atol=1e-6)


def test_out_of_memory_halves_the_batch_size_and_finally_fails(monkeypatch, cli):
    batch_sizes = []
    max_batch_size = 1
    compute_step = GridFitter.compute_step

    def compute_step_with_memory_limit(fitter, frame_indices):
        batch_sizes.append(len(frame_indices))
        if len(frame_indices) > max_batch_size:
            raise torch.OutOfMemoryError
        return compute_step(fitter, frame_indices)

    monkeypatch.setattr(GridFitter, "compute_step", compute_step_with_memory_limit)
    monkeypatch.setattr(presets.ModelPreset, "get_batch_size", lambda *_: 4)
    method = replace(presets.FAST_PRESET, epochs=1, min_steps=5)
    segment_job = SegmentJob(method, SHAPE, seed=0, epochs=None, precision="float16", detail_depth=0)
    tensors = fit_segment(segment_job, FRAMES, CheckpointFile(Path("unused")), Progress(), CPU)
    assert batch_sizes == [4, 2, 1, 1, 1, 1, 1]
    assert len(tensors["frames.errors"]) == 5

    max_batch_size = 0
    assert_input_error(cli, ["fit", make_video("video.mkv", FRAMES)], "memory")


def test_segments_are_distributed_over_all_gpus_by_default(monkeypatch):
    requested_devices = []

    def fit_segment_on_cpu(segment_job, frames, checkpoint_file, progress, device):
        requested_devices.append(str(device))
        return fit_segment(segment_job, frames, checkpoint_file, progress, CPU)

    def open_cuda_workers(settings, device):
        return workers.open_workers(settings, torch.device("cuda"))

    video_path = make_video("video.mkv", make_panning_frames(64, 48, 12))
    serial_result = stegacli.fit(video_path, "serial.safetensors", settings=SETTINGS)
    monkeypatch.setattr(workers, "fit_segment", fit_segment_on_cpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("stegacli.nerv.fitting.job.open_workers", open_cuda_workers)
    parallel_result = stegacli.fit(video_path, settings=SETTINGS)

    assert len(requested_devices) == 3
    assert set(requested_devices) == {"cuda:0", "cuda:1"}
    assert parallel_result.video_psnr == pytest.approx(serial_result.video_psnr, abs=0.3)


@pytest.mark.parametrize("device", GPU_DEVICES)
def test_gpu_results_match_the_cpu(device):
    video_path = make_video("video.mkv", make_panning_frames(192, 128, 8))
    load_sample_image("astronaut.png", (40, 40)).save("image.png")
    cpu_result = stegacli.fit(video_path, "cpu.safetensors", settings=SETTINGS)
    gpu_result = stegacli.embed(video_path, "image.png", sign="a", settings=replace(SETTINGS, device=device))
    assert gpu_result.clean_psnr == pytest.approx(cpu_result.video_psnr, abs=0.7)
    rendered_psnr = measure_rendered_psnr(gpu_result.model, video_path)
    assert rendered_psnr == pytest.approx(gpu_result.video_psnr, abs=0.01)
    assert stegacli.verify(gpu_result.model, against="image.png", device="cpu").verified

    batched_settings = Settings(size=150_000, device=device)
    batched_result = stegacli.fit(video_path, "batched.safetensors", settings=batched_settings)
    assert batched_result.video_psnr > cpu_result.video_psnr

    load_sample_image("coffee.png", (256, 256)).save("cover.png")
    stegacli.image_embed("cover.png", "hello", device=device)
    assert stegacli.image_reveal("cover.stego.png").payload == "hello"


def test_gpu_with_an_outdated_driver_is_not_selected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_device().type != "cuda"


@pytest.mark.skipif(HAS_GPU, reason="requires a machine without a GPU")
def test_failing_gpu_falls_back_to_the_cpu_only_if_it_was_selected_automatically(monkeypatch, cli):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    load_sample_image("coffee.png", (96, 96)).save("cover.png")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("cover.png").read_bytes())))
    for arguments in (
        ["image-embed", "-", "--text", "a"],
        ["fit", make_video("in.mkv", FRAMES), "--epochs", 1],
    ):
        result = cli(*arguments)
        assert result.code == 0
        assert "Going on with the CPU, as mps failed" in result.err
    assert cli("render", "model.safetensors", "--device", "mps").code == 2


@pytest.mark.parametrize("mode", ["area", "bilinear"])
@pytest.mark.parametrize("shape", [(7, 9), (40, 31), (23, 5)])
def test_matrix_resizing_matches_torch_interpolate(mode, shape):
    planes = torch.rand(1, 3, 23, 17)
    expected = torch.nn.functional.interpolate(planes, shape, mode=mode, antialias=mode != "area")
    torch.testing.assert_close(resize_planes(planes, shape, mode), expected)


def test_image_embed_uses_no_operator_that_mps_lacks():
    load_sample_image("coffee.png", (131, 97)).save("cover.png")
    recorder = OperatorRecorder()
    with recorder:
        stegacli.image_embed("cover.png", "a", device="cpu")
    assert any("convolution" in name for name in recorder.operator_names)
    for name in recorder.operator_names:
        assert "adaptive_avg" not in name
        assert "_aa" not in name


@pytest.mark.parametrize(
    ("graph_behaviour", "expected_replays"), [("correct", 3), ("stale", 1), ("failing", 0)]
)
def test_cuda_graph_is_used_only_if_its_first_replay_is_correct(
    monkeypatch, graph_behaviour, expected_replays
):
    replayed_inputs = []

    def capture_fake_graph(function, static_inputs):
        assert not gc.isenabled()
        if graph_behaviour == "failing":
            raise RuntimeError("operation not permitted when stream is capturing")

        def replay_graph(*inputs):
            replayed_inputs.append(inputs)
            return function(*static_inputs) if graph_behaviour == "stale" else function(*inputs)

        return replay_graph

    monkeypatch.setattr(cuda_graph, "can_capture_graph", lambda _: True)
    monkeypatch.setattr(cuda_graph, "capture_graph", capture_fake_graph)
    double_values = cuda_graph.GraphedFunction(lambda values: [2 * values])
    assert double_values(torch.tensor([3.0]))[0].item() == 6
    assert double_values(torch.tensor([4.0]))[0].item() == 8
    assert len(replayed_inputs) == expected_replays
    assert gc.isenabled()


def test_tf32_stays_disabled_until_the_last_full_precision_context_exits():
    first_context = use_full_precision()
    second_context = use_full_precision()
    with torch.enable_grad():
        first_context.__enter__()
        second_context.__enter__()
        first_context.__exit__(None, None, None)
        assert not torch.backends.cudnn.allow_tf32
        second_context.__exit__(None, None, None)
    assert torch.backends.cudnn.allow_tf32
