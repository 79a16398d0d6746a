"""Selecting a device, and the floating-point precision to compute in on it."""

import ctypes
import platform
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from stegacli.calls import get_current_call
from stegacli.errors import DeviceError, InputError

# The `mallopt` parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
CPU_BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`, such as cuda:1. The default is the first available of CUDA, MPS and CPU."""
    device_counts = _count_devices()
    available_types = [device_type for device_type, count in device_counts.items() if count]
    call = get_current_call()
    default_name = "cpu" if call.is_cpu_only else available_types[0]
    device_type, _, index = (name or default_name).lower().partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= device_counts.get(device_type, 0):
        raise InputError(
            f"--device {name} is not available", f"This machine has: {', '.join(available_types)}."
        )
    if not name and device_type != "cpu":
        call.auto_selected_gpu = device_type
    _raise_malloc_thresholds()
    return torch.device(device_type, int(index)) if index else torch.device(device_type)


def _count_devices() -> dict[str, int]:
    """Return the number of usable devices of each type, in order of preference."""
    # `device_count` includes cards whose driver is too old. `is_available` excludes them, with a warning.
    with warnings.catch_warnings(action="ignore"):
        cuda_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"cuda": cuda_count, "mps": int(torch.backends.mps.is_available()), "cpu": 1}


def _raise_malloc_thresholds() -> None:
    """Make glibc keep freed frame-sized buffers. Their page faults otherwise take a sixth of each step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)


@contextmanager
def translate_memory_errors(device: torch.device) -> Iterator[None]:
    """Raise DeviceError if `device` runs out of memory. MPS and cuBLAS raise a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC_FAILED", str(error)):
            raise DeviceError(
                f"{device} has too little free memory for one frame", "Free some memory, or use --device cpu."
            ) from None
        raise


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` has it natively, or else float32, which is faster than emulation."""
    return torch.bfloat16 if _has_native_bfloat16(device) else torch.float32


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    capabilities = torch.cpu.get_capabilities()
    if not any(capabilities.get(feature) for feature in CPU_BFLOAT16_FEATURES):
        return False
    # oneDNN runs the kernels, and ONEDNN_MAX_CPU_ISA may restrict it to fewer features than the CPU has.
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def use_fast_precision(device: torch.device) -> torch.autocast:
    """Return a context that autocasts to bfloat16 if `device` has it natively."""
    is_enabled = get_fast_dtype(device) == torch.bfloat16
    return torch.autocast(device.type if is_enabled else "cpu", torch.bfloat16, is_enabled)


class _Tf32Guard:
    """A reference-counted context that disables TF32 in cuDNN.

    cuDNN's flags are process-wide, so the first thread to enter sets them and the last to exit restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._exit_stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._exit_stack.close()


_TF32_GUARD = _Tf32Guard()


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable gradients and TF32, so that every device renders the same frames in float32."""
    with torch.no_grad(), _TF32_GUARD:
        yield


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the CPU generator, the only one that this package uses, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
