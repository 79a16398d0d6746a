"""Periodic checkpoints, from which the same command resumes training after an interruption."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer

from stegacli.errors import InputError
from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.files.outputs import Output
from stegacli.files.transaction import OutputRole, write_outputs


class CheckpointHeader(container.ContainerHeader, frozen=True):
    kind: str = "checkpoint"
    version: int = 1
    job: str  # The SHA-256 of the job's identity.
    step: Annotated[int, Field(ge=0)]
    seconds: Annotated[float, Field(ge=0)]


@dataclass
class CheckpointFile:
    """The storage of one checkpoint."""

    path: Path

    def read_bytes(self) -> bytes | None:
        """Return the file's content, or None if it does not exist."""
        return self.path.read_bytes() if self.path.exists() else None

    def write_bytes(self, data: bytes) -> None:
        write_outputs({Output(self.path, force=True): data}, OutputRole.PREREQUISITE)


class Checkpoint:
    """Saves and restores a set of tensors and the state of their optimizers.

    Attributes:
        step: The number of completed steps at the last save or restore.
        seconds: The training time at that point.
    """

    SAVE_INTERVAL_SECONDS = 40.0

    def __init__(
        self,
        file: CheckpointFile,
        job_identity: object,
        get_tensors: Callable[[], Mapping[str, Tensor]],
        optimizers: Sequence[Optimizer],
    ) -> None:
        """Restore the tensors and `optimizers` in place from `file`, if it exists.

        `job_identity` holds every input that the checkpoint depends on. Its `repr` must match the saved one.
        """
        self._file = file
        self._get_tensors = get_tensors
        self._optimizers = optimizers
        self._job_digest = hashlib.sha256(ascii(job_identity).encode()).hexdigest()
        self.step = 0
        self.seconds = 0.0
        data = file.read_bytes()
        if data is not None:
            self._restore_state(Input(file.path, data))

    def save_if_due(self, step: int, seconds: float) -> None:
        if seconds < self.seconds + self.SAVE_INTERVAL_SECONDS or step <= self.step:
            return
        self.step = step
        self.seconds = seconds
        header = CheckpointHeader(job=self._job_digest, step=step, seconds=seconds)
        arrays = {name: tensor.cpu().numpy() for name, tensor in self._collect_state().items()}
        self._file.write_bytes(container.serialize_tensors(header, arrays))

    def _collect_state(self) -> dict[str, Tensor]:
        """Return the live tensors by their stored names."""
        state = {f"module.{name}": tensor for name, tensor in self._get_tensors().items()}
        for optimizer_index, optimizer in enumerate(self._optimizers):
            for weight_index, weight_state in optimizer.state_dict()["state"].items():
                for name, tensor in weight_state.items():
                    state[f"optimiser.{optimizer_index}.{weight_index}.{name}"] = tensor
        return state

    def _restore_state(self, source: Input) -> None:
        header, saved_tensors = container.load_file(source, CheckpointHeader)
        if header.job != self._job_digest:
            raise InputError(
                f"{source}: is a checkpoint of training with other images or settings",
                "Repeat that command to finish it, or name another output.",
            )
        for optimizer in self._optimizers:
            _allocate_optimizer_state(optimizer)
        state = self._collect_state()
        # A weight with no update before the save has no optimizer state in the file, and gets zeros.
        expected_shapes = {
            name: tuple(tensor.shape)
            for name, tensor in state.items()
            if name in saved_tensors or name.startswith("module.")
        }
        container.check_shapes(source, saved_tensors, expected_shapes)
        for name, tensor in state.items():
            tensor.copy_(torch.tensor(saved_tensors.get(name, 0)))
        self.step = header.step
        self.seconds = header.seconds


def _allocate_optimizer_state(optimizer: Optimizer) -> None:
    """Take a step with zero gradients, since an optimizer creates each weight's state in its first update."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
