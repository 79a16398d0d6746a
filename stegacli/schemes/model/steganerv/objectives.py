"""The loss of the NeRV and StegaNeRV papers, and the fitter of the original NeRV."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stegacli.media.video.frame_store import FrameSequence
from stegacli.metrics import get_ssim_window_size
from stegacli.nerv.fitting.method import NetworkFitter
from stegacli.nerv.nerv import Nerv
from stegacli.nerv.shape import NervShape, NetworkShape
from stegacli.training.devices import use_fast_precision
from stegacli.training.loop import StepResult, compute_cosine_rate

L1_LOSS_WEIGHT = 0.7
SSIM_SIGMA = 1.5
# The stabilizing constants of SSIM's luminance term and of its contrast-structure term.
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2
FIT_LEARNING_RATE = 5e-4
FIT_BETAS = (0.5, 0.999)


def compute_l1_ssim_loss(actual: Tensor, expected: Tensor) -> StepResult:
    """Return 0.7·L1 + 0.3·(1 − SSIM) between two batches of images from 0 to 1, and their MSE in levels."""
    difference = actual - expected
    l1_term = L1_LOSS_WEIGHT * difference.abs().mean()
    ssim_term = (1 - L1_LOSS_WEIGHT) * (1 - _compute_ssim(actual, expected))
    return StepResult(l1_term + ssim_term, 255**2 * difference.detach().square().mean())


def _compute_ssim(x: Tensor, y: Tensor) -> Tensor:
    """Return a differentiable equivalent of `metrics.ssim` for the batches `x` and `y`."""
    # All local means come from one blur, which is vectorized over the stacked planes.
    stacked_planes = torch.cat([x, y, x * y, x.square() + y.square()], 1)
    mean_x, mean_y, mean_product, mean_square_sum = _blur_planes(stacked_planes).chunk(4, 1)
    product_of_means = mean_x * mean_y
    sum_of_squared_means = mean_x.square() + mean_y.square()
    luminance = (2 * product_of_means + SSIM_C1) / (sum_of_squared_means + SSIM_C1)
    numerator = luminance * (2 * (mean_product - product_of_means) + SSIM_C2)
    denominator = mean_square_sum - sum_of_squared_means + SSIM_C2
    return (numerator / denominator).mean()


def _blur_planes(planes: Tensor) -> Tensor:
    """Apply SSIM's separable Gaussian window to each of the (batch, planes, height, width) `planes`."""
    _, plane_count, height, width = planes.shape
    window_side = get_ssim_window_size(height, width)
    offsets = torch.arange(window_side, device=planes.device) - window_side // 2
    kernel = (-offsets.square() / (2 * SSIM_SIGMA**2)).softmax(0).expand(plane_count, 1, 1, window_side)
    blurred_rows = functional.conv2d(
        planes.contiguous(memory_format=torch.channels_last), kernel, groups=plane_count
    )
    return functional.conv2d(blurred_rows, kernel.mT, groups=plane_count).contiguous()


def convert_to_batch(levels: Tensor) -> Tensor:
    """Convert (height, width, planes) from 0 to 255 to (1, planes, height, width) from 0 to 1."""
    return levels.permute(2, 0, 1)[None] / 255


def compute_frame_loss(network_output: Tensor, source_frame: Tensor) -> StepResult:
    """Return the loss between `network_output`, which is centered on 0, and `source_frame`, in levels."""
    return compute_l1_ssim_loss(convert_to_batch(256 * network_output + 128), convert_to_batch(source_frame))


class NervFitter(NetworkFitter):
    """Fits the original NeRV as published: with Adam, a cosine schedule, and one frame in each step."""

    def __init__(
        self,
        shape: NetworkShape,
        frames: FrameSequence,
        device: torch.device,
        cache_frames: bool,
        precision: str,
    ) -> None:
        assert isinstance(shape, NervShape)
        self.network = Nerv(shape).to(device)
        self.optimizers = [
            torch.optim.Adam(self.network.parameters(), FIT_LEARNING_RATE, FIT_BETAS, fused=True)
        ]
        self._frames = frames
        self._device = device

    def get_state(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def compute_step(self, frame_indices: Sequence[int]) -> StepResult:
        (frame_index,) = frame_indices
        with use_fast_precision(self._device):
            network_output = self.network(frame_index)
        source_frame = torch.from_numpy(self._frames[frame_index]).to(self._device)
        return compute_frame_loss(network_output, source_frame)

    def update_schedule(self, step_index: int, completed_fraction: float) -> float:
        return compute_cosine_rate(step_index, completed_fraction)
