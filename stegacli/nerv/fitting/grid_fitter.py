"""The training step of the grid NeRV. It works on blocks of pixels, and never assembles a frame."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from stegacli.media.video.frame_store import FrameSequence, sample_frame_indexes
from stegacli.nerv.fitting.method import NetworkFitter
from stegacli.nerv.fitting.objectives import ERROR_FLOOR, create_fit_optimizers
from stegacli.nerv.fitting.pca_initialization import initialize_grids
from stegacli.nerv.fitting.pursuit import choose_codes
from stegacli.nerv.fitting.rate import RateLoss
from stegacli.nerv.grid_nerv import FeatureGrid, GridNeRV, pixels_to_cells
from stegacli.nerv.shape import GridShape, NetworkShape
from stegacli.progress import Progress
from stegacli.training.cuda_graph import GraphedFunction
from stegacli.training.devices import use_fast_precision, use_full_precision
from stegacli.training.loop import StepResult, compute_trapezoid_rate
from stegacli.training.weights import round_weights

# Plain gradient descent learns a block's fine patterns last. So the residual is divided by this power of its
# covariance, which gains 0.5 dB. The exponent falls to zero in the second half of the fit.
WHITENING_EXPONENT = 0.45
WHITENING_DAMPING = 0.01
WHITENING_INTERVAL_STEPS = 64
# A fit with more steps than this does better with lower learning rates.
FULL_RATE_STEPS = 3000
RATE_DECAY_EXPONENT = 0.33
# The block codes will correct the worst blocks, so a block's weight falls with this power of its error.
ROBUST_LOSS_EXPONENT = 0.7
# After this fraction of a compact fit, the kernels are quantized and frozen.
KERNEL_FREEZE_FRACTION = 0.92
# After fewer steps than this, the head is solved by ridge regression.
SHORT_FIT_STEPS = 150
RIDGE_PENALTY = 1e-4


class GridFitter(NetworkFitter):
    network: GridNeRV

    def __init__(
        self,
        shape: NetworkShape,
        frames: FrameSequence,
        device: torch.device,
        cache_frames: bool,
        precision: str = "float16",
    ) -> None:
        assert isinstance(shape, GridShape)
        self.network = GridNeRV.create_untrained(shape).to(device)
        self._frames = frames
        self._precision = precision
        self._rate_loss = RateLoss(self.network) if precision == "compact" else None
        self._head_weight, self._head_bias = self.network.head.parameters()
        self._body_weights = [
            weight
            for weight in self.network.parameters()
            if weight is not self._head_weight and weight is not self._head_bias
        ]
        self._target_cache: dict[int, Tensor] | None = {} if cache_frames else None
        samples_per_block = len(self._head_bias)
        self._covariance = torch.zeros(samples_per_block, samples_per_block)
        self._whitening = torch.eye(samples_per_block, device=self._head_bias.device)
        self._gradient_functions = {
            train_kernels: GraphedFunction(partial(self._compute_gradients, train_kernels))
            for train_kernels in (False, True)
        }
        self._step_count = 0
        self._are_kernels_frozen = False
        self.optimizers = create_fit_optimizers(self.network)

    def get_state(self) -> dict[str, Tensor]:
        state = self.network.state_dict() | {"covariance": self._covariance, "whitening": self._whitening}
        if self._rate_loss:
            state["rate"] = self._rate_loss.state
        state["motion"] = torch.from_numpy(self.network.motion)
        return state

    def initialize_network(self) -> None:
        initialize_grids(self.network, self._frames)

    def compute_step(self, frame_indices: Sequence[int]) -> StepResult:
        """Set the gradients for a batch of frames. The returned loss has no autograd graph."""
        targets = torch.stack([self._load_target_cells(index) for index in frame_indices])
        grid_features = [self._interpolate_features(grid, frame_indices) for grid in self.network.grids]
        train_kernels = not self._are_kernels_frozen
        detached_features = [features.detach() for features in grid_features]
        error, self._residuals, *gradients = self._gradient_functions[train_kernels](
            targets, *detached_features
        )

        # The next replay of a CUDA graph overwrites its outputs, so whatever outlives this step is cloned.
        grid_count = len(grid_features)
        torch.autograd.backward(grid_features, [gradient.clone() for gradient in gradients[:grid_count]])
        if self._rate_loss:
            self._rate_loss.add_gradients(frame_indices, len(self._frames))
        if train_kernels:
            weights = (*self._body_weights, self._head_weight, self._head_bias)
            for weight, gradient in zip(weights, gradients[grid_count:], strict=True):
                weight.grad = gradient
        return StepResult(error, error.clone())

    def update_schedule(self, step: int, completed_fraction: float) -> float:
        self._step_count = step + 1
        if self._rate_loss:
            self._rate_loss.update_weight(step)
            is_freeze_due = completed_fraction > KERNEL_FREEZE_FRACTION and step > SHORT_FIT_STEPS
            if is_freeze_due and not self._are_kernels_frozen:
                # In the remaining steps, the grids compensate for the kernels' quantization error.
                round_weights(self.network, self._precision, name_suffix="weight")
                self._are_kernels_frozen = True
        if step % WHITENING_INTERVAL_STEPS == 0:
            self._update_whitening(completed_fraction)

        rate = compute_trapezoid_rate(step, completed_fraction)
        if completed_fraction:
            # This is FULL_RATE_STEPS divided by the projected number of steps.
            step_ratio = FULL_RATE_STEPS * completed_fraction / max(step, 1)
            rate *= min(1, step_ratio) ** RATE_DECAY_EXPONENT
        return rate

    def finalize_network(self, progress: Progress) -> None:
        if self._rate_loss:
            self._rate_loss.quantize_grids()
        if self._step_count < SHORT_FIT_STEPS:
            self._solve_head()
        if self._precision in ("int8", "compact"):
            # Rounding comes first, so that the codes compensate for the quantization error.
            round_weights(self.network, self._precision)
        if self.network.codes:
            with use_full_precision():
                choose_codes(self.network.codes, len(self._frames), self._compute_residuals, progress)

    def _interpolate_features(self, grid: FeatureGrid, frame_indices: Sequence[int]) -> Tensor:
        if self._rate_loss:
            return torch.stack(
                [self._rate_loss.compute_quantized_features(grid, index) for index in frame_indices]
            )
        return torch.stack([grid(index) for index in frame_indices])

    def _compute_gradients(
        self, train_kernels: bool, targets: Tensor, *grid_features: Tensor
    ) -> list[Tensor]:
        """Return the mean squared error, the weighted residuals, and the gradients.

        The gradients are those of `grid_features` and then, if `train_kernels`, of the body and the head.
        """
        feature_leaves = [features.detach().requires_grad_() for features in grid_features]
        with use_fast_precision(targets.device):
            hidden = self.network.compute_hidden_features(feature_leaves).flatten(0, 2)

        # The head is differentiated by hand. Its residuals are output minus target, in levels.
        with torch.no_grad():
            head_weight = (256 * self._head_weight).to(hidden.dtype)
            head_bias = (256 * self._head_bias).to(hidden.dtype)
            samples_per_block = len(head_bias)
            residuals = targets.flatten(0, 2).to(hidden.dtype).sub_(128)
            residuals.addmm_(hidden, head_weight.T, beta=-1).add_(head_bias)

            frame_residuals = residuals.view(len(targets), -1, samples_per_block)
            block_errors = (
                torch.linalg.vector_norm(frame_residuals, dim=2).float().square() / samples_per_block
            )
            frame_errors = block_errors.mean(1)
            # The loss is the logarithm of each frame's error, so its gradient is divided by that error.
            error_scales = frame_errors[:, None] + ERROR_FLOOR
            block_weights = (1 + block_errors / error_scales) ** -ROBUST_LOSS_EXPONENT / error_scales
            frame_residuals.mul_(block_weights.to(hidden.dtype)[..., None])

            # The whitening is folded into the small matrices on either side, so it costs almost nothing.
            whitening = self._whitening * (512 / residuals.numel())
            hidden_gradient = residuals @ (whitening @ self._head_weight).to(hidden.dtype)
            head_gradients = []
            if train_kernels:
                head_gradients.append(whitening @ (residuals.T @ hidden).float())
                head_gradients.append(whitening @ residuals.sum(0).float())

        inputs = feature_leaves + self._body_weights if train_kernels else feature_leaves
        body_gradients = torch.autograd.grad(hidden, inputs, hidden_gradient)
        return [frame_errors.mean(), residuals, *body_gradients, *head_gradients]

    def _update_whitening(self, completed_fraction: float) -> None:
        residuals = self._residuals.float()
        self._covariance.lerp_((residuals.T @ residuals).cpu(), 0.5)
        variances, directions = torch.linalg.eigh(self._covariance)
        relative_variances = variances.clamp_min(0) / (variances.mean() + 1e-20) + WHITENING_DAMPING
        exponent = -WHITENING_EXPONENT * min(1, 2 - 2 * completed_fraction)
        self._whitening.copy_(directions * relative_variances**exponent @ directions.T)

    def _solve_head(self) -> None:
        """Fit the head by least squares. Gradient descent needs about 100 steps to give a usable frame."""
        network = self.network
        gram_matrix = torch.tensor(0.0).double()
        cross_products = torch.tensor(0.0).double()
        with use_full_precision():
            for index in sample_frame_indexes(len(self._frames)):
                grid_features = [grid(index)[None] for grid in network.grids]
                hidden = network.compute_hidden_features(grid_features).flatten(0, 2)
                residuals = (self._load_target_cells(index).flatten(0, 1) - 128.0) / 256 - network.head(
                    hidden
                )
                # A constant feature solves for the bias.
                hidden = functional.pad(hidden, (0, 1), value=1)
                gram_matrix = gram_matrix + (hidden.T @ hidden).cpu().double()
                cross_products = cross_products + (hidden.T @ residuals).cpu().double()
            gram_matrix.diagonal().add_(RIDGE_PENALTY * gram_matrix.diagonal().mean())
            update = torch.linalg.solve(gram_matrix, cross_products).float().to(self._head_bias.device)
            self._head_weight.add_(update[:-1].T)
            self._head_bias.add_(update[-1])

    def _compute_residuals(self, frame_index: int) -> Tensor:
        """Return a frame's target minus the network's output, as (rows, columns, samples)."""
        with use_fast_precision(self._head_bias.device):
            cells = self.network.render_cells(frame_index)[0]
        return self._load_target_cells(frame_index).float().div_(256).sub_(0.5).sub_(cells)

    def _load_target_cells(self, frame_index: int) -> Tensor:
        """Return a stabilized source frame as 8-bit cells of shape (rows, columns, samples)."""
        if self._target_cache is not None and frame_index in self._target_cache:
            return self._target_cache[frame_index]
        frame = self.network.stabilize_frame(self._frames[frame_index], frame_index)
        cells = pixels_to_cells(frame, self.network.dimensions.levels[-1].stride)
        if self._target_cache is not None:
            self._target_cache[frame_index] = cells
        return cells
