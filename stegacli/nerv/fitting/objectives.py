"""The loss and the optimizers of the grid NeRV."""

from torch import Tensor
from torch.optim import Optimizer

from stegacli.nerv.grid_nerv import GridNeRV
from stegacli.training.loop import StepResult, create_adam_optimizer, create_network_optimizers

# This is added to an error before its logarithm, so that the gradient vanishes for a nearly exact frame.
ERROR_FLOOR = 0.05
KERNEL_LEARNING_RATE = 6e-3
GRID_LEARNING_RATE = 0.1
KERNEL_WEIGHT_DECAY = 0.03
GRID_WEIGHT_DECAY = 0.004


def compute_log_error_loss(error: Tensor) -> StepResult:
    """Return the log of a mean squared `error`. It matches mean PSNR, and keeps gradients at one scale."""
    return StepResult((error + ERROR_FLOOR).log(), error)


def create_fit_optimizers(network: GridNeRV) -> list[Optimizer]:
    kernel_optimizers = create_network_optimizers(
        network.parameters(), KERNEL_LEARNING_RATE, decay=KERNEL_WEIGHT_DECAY, graphed=True
    )
    keyframes = []
    for grid in network.grids:
        keyframes += grid.create_trainable_keyframes()
    return [*kernel_optimizers, create_adam_optimizer(keyframes, GRID_LEARNING_RATE, GRID_WEIGHT_DECAY)]
