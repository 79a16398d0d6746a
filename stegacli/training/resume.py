"""Encrypted intermediate results, kept in a directory beside the output so that the same command resumes."""

import copy
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import chain
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch.optim import Optimizer

from stegacli.crypto.aead import AeadCipher
from stegacli.crypto.stream import derive_key
from stegacli.errors import ReadBackError
from stegacli.files import container
from stegacli.files.container import Tensors
from stegacli.files.outputs import Output
from stegacli.files.paths import MAX_NAME_BYTES
from stegacli.files.temporary_files import SCRATCH_PREFIX
from stegacli.progress import Progress
from stegacli.training.checkpoints import Checkpoint, CheckpointFile
from stegacli.training.loop import list_parameter_groups

CIPHER = AeadCipher("work in progress")
DIRECTORY_SUFFIX = ".resume"
FILE_SUFFIX = ".sealed"
# Files with this prefix hold the fitted video, and are kept after a failed read-back.
FIT_PREFIX = "fit-"


@dataclass
class EncryptedCheckpointFile(CheckpointFile):
    secret: bytes
    on_write: Callable[[], None]

    def read_bytes(self) -> bytes | None:
        """Return the plaintext, or None if the file is missing or damaged."""
        ciphertext = super().read_bytes()
        if not ciphertext:
            return None
        return CIPHER.decrypt(self.secret, ciphertext)

    def write_bytes(self, data: bytes) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        super().write_bytes(CIPHER.encrypt(self.secret, data))
        self.on_write()


class ResumeDirectory:
    """A store of named intermediate results.

    Each file's name and key are derived from the `repr` of all the inputs that it depends on, so only someone
    who has those inputs can read it.
    """

    def __init__(self, path: Path, inputs: Sequence[object]) -> None:
        self.path = path
        self._file_prefix = ""
        self._secret = _hash_inputs(metadata.version("stegacli"), *inputs)
        self._clock_file = replace(self.get_file("clock"), on_write=lambda: None)
        self.previous_run_seconds = float(self._clock_file.read_bytes() or 0)
        self._start_time = time.monotonic() - self.previous_run_seconds

    def derive_scope(self, *inputs: object, is_fit: bool = False) -> "ResumeDirectory":
        """Return a view for results that also depend on `inputs`. If `is_fit`, its files get FIT_PREFIX."""
        scope = copy.copy(self)
        scope._secret = _hash_inputs(self._secret, *inputs)
        if is_fit:
            scope._file_prefix = FIT_PREFIX
        return scope

    def get_file(self, name: str) -> EncryptedCheckpointFile:
        file_name = self._file_prefix + derive_key(self._secret, f"name of {name}", 16).hex() + FILE_SUFFIX
        file_secret = derive_key(self._secret, f"key of {name}")
        return EncryptedCheckpointFile(self.path / file_name, file_secret, self._save_elapsed_time)

    def load_tensors(self, name: str) -> Tensors | None:
        data = self.get_file(name).read_bytes()
        return None if data is None else safetensors.numpy.load(data)

    def save_tensors(self, name: str, tensors: Tensors) -> None:
        self.get_file(name).write_bytes(container.serialize_tensors(None, tensors))

    def load_or_compute(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return the saved result `name`, or else call `compute` and save its result."""
        tensors = self.load_tensors(name)
        if tensors is None:
            tensors = compute()
            self.save_tensors(name, tensors)
        return tensors

    def load_or_save_bytes(self, name: str, new_data: bytes) -> bytes:
        """Return the saved bytes `name`, or else save and return `new_data`."""
        tensors = self.load_or_compute(name, lambda: {name: np.frombuffer(new_data, np.uint8)})
        return tensors[name].tobytes()

    def load_or_train(
        self, stage: str, optimizers: Sequence[Optimizer], train: Callable[[Checkpoint], None]
    ) -> None:
        """Call `train`, or load the weights if an earlier run finished `stage`.

        Every tensor that `train` modifies must be a parameter of one of `optimizers`.
        """
        parameters = chain.from_iterable(group["params"] for group in list_parameter_groups(optimizers))
        weights = {str(index): parameter.detach() for index, parameter in enumerate(parameters)}
        checkpoint_file = self.get_file(f"{stage}, unfinished")

        def train_weights() -> Tensors:
            train(Checkpoint(checkpoint_file, stage, lambda: weights, optimizers))
            return {name: weight.cpu().numpy() for name, weight in weights.items()}

        for name, values in self.load_or_compute(stage, train_weights).items():
            weights[name].copy_(torch.tensor(values))
        checkpoint_file.path.unlink(missing_ok=True)

    def _save_elapsed_time(self) -> None:
        self._clock_file.write_bytes(str(time.monotonic() - self._start_time).encode())


@contextmanager
def open_resume_directory(
    output: Output, inputs: Sequence[object], progress: Progress
) -> Iterator[ResumeDirectory]:
    """Yield the resume directory of `output`, and remove it when the job succeeds.

    After a failed read-back, only the fit is kept. For stdout, the directory is temporary.
    """
    if output.path is None:
        with tempfile.TemporaryDirectory(prefix="stegacli-") as temporary_directory:
            yield ResumeDirectory(Path(temporary_directory), inputs)
        return
    max_stem_bytes = MAX_NAME_BYTES - len(DIRECTORY_SUFFIX)
    stem = os.fsencode(output.path.name)[:max_stem_bytes].decode(errors="ignore")
    path = output.path.with_name(stem + DIRECTORY_SUFFIX)
    resume_directory = ResumeDirectory(path, inputs)
    if resume_directory.previous_run_seconds:
        progress.note(f"Resuming from the work in {path}.")
    try:
        yield resume_directory
    except ReadBackError:
        _remove_saved_files(path, keep_prefix=FIT_PREFIX)
        if _has_saved_files(path):
            progress.note(f"The fit is kept in {path}, for a run with the same video and training options.")
        raise
    except (KeyboardInterrupt, SystemExit, OSError):
        if _has_saved_files(path):
            progress.note(f"The work so far is in {path}. The same command resumes from there.")
        else:
            _remove_saved_files(path)
        raise
    _remove_saved_files(path)


def _has_saved_files(directory: Path) -> bool:
    return any(directory.glob(f"*{FILE_SUFFIX}"))


def _remove_saved_files(directory: Path, keep_prefix: str | None = None) -> None:
    """Remove the saved files whose names lack `keep_prefix`, and then `directory` if it is empty."""
    for path in directory.glob(f"*{FILE_SUFFIX}"):
        if not (keep_prefix and path.name.startswith(keep_prefix)):
            path.unlink()
    for scratch_directory in directory.glob(f"{SCRATCH_PREFIX}*"):
        shutil.rmtree(scratch_directory)
    # The directory may hold other files, or may never have been created.
    with suppress(OSError):
        directory.rmdir()


def _hash_inputs(*inputs: object) -> bytes:
    return hashlib.sha256(ascii(inputs).encode()).digest()
