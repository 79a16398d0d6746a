"""Running a function as one CUDA graph, for steps whose kernels take longer to launch than to execute."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

TensorFunction = Callable[..., Sequence[Tensor]]

WARM_UP_CALL_COUNT = 3
# Relative to an output's norm. A bfloat16 sum varies slightly with the order of its terms.
MAX_RELATIVE_DIFFERENCE = 0.05

_CAPTURE_LOCK = threading.Lock()
_GRAPHS_DISABLED = threading.Event()


class GraphedFunction:
    """Captures `function` as a CUDA graph on the first call, and replays that graph afterwards.

    It calls `function` directly on other devices, if the capture fails, or if the graph's outputs differ.

    `function` must have no side effects, must not synchronize with the device, and must always get the same
    shapes. Any other tensor that it reads must keep its address. The next call overwrites the outputs.
    """

    def __init__(self, function: TensorFunction) -> None:
        self._function = function
        self._implementation: TensorFunction | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._implementation is None:
            self._implementation = self._function
            if can_capture_graph(inputs[0].device):
                with suppress(RuntimeError):
                    self._implementation = self._capture_and_verify(inputs)
        return self._implementation(*inputs)

    def _capture_and_verify(self, inputs: Sequence[Tensor]) -> TensorFunction:
        """Return the graph if it reproduces the function's outputs for `inputs`, or else the function."""
        # The capture uses different values, so that a graph that ignores its inputs fails the comparison.
        with _CAPTURE_LOCK, _disable_garbage_collection():
            graph = capture_graph(self._function, [torch.ones_like(tensor) for tensor in inputs])
        output_pairs = zip(graph(*inputs), self._function(*inputs), strict=True)
        if all(_is_close(actual, expected) for actual, expected in output_pairs):
            return graph
        return self._function


def can_capture_graph(device: torch.device) -> bool:
    return device.type == "cuda" and not _GRAPHS_DISABLED.is_set()


@contextmanager
def disable_cuda_graphs() -> Iterator[None]:
    """Prevent captures in all threads, so that a benchmark can measure the speedup of graphs."""
    _GRAPHS_DISABLED.set()
    try:
        yield
    finally:
        _GRAPHS_DISABLED.clear()


def capture_graph(function: TensorFunction, static_inputs: Sequence[Tensor]) -> TensorFunction:
    """Return a function that copies its arguments into `static_inputs`, and replays `function` as a graph."""
    device = static_inputs[0].device
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # This outer context restores the current stream, which a failed capture leaves changed.
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_CALL_COUNT):
                function(*static_inputs)
            # The error mode is thread-local, since other threads may be training on other GPUs.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                static_outputs = function(*static_inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def replay_graph(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.cuda.device(device):
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            graph.replay()
        return static_outputs

    return replay_graph


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    difference = (actual.float() - expected.float()).norm()
    return bool(difference <= MAX_RELATIVE_DIFFERENCE * expected.float().norm())


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Suspend the collector, since freeing an earlier graph during a capture invalidates the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
