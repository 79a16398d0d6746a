"""The first stage of training: on single tiles, at a small fraction of the cost of full-size images.

The side of a tile equals the total stride of the ResNet, which ends in global average pooling. So if every
tile of an image has the same mark, a retriever that is trained on one tile works at any image size.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from stegacli.perceptual.autoencoder import LatentModel
from stegacli.schemes.image.learned.model import ImageModel, ImageModelHeader, draw_random_signs
from stegacli.schemes.image.learned.retriever import Retriever
from stegacli.training.crops import sample_random_crops
from stegacli.training.devices import use_fast_precision, use_full_precision
from stegacli.training.loop import StepResult
from stegacli.training.muon import Muon

TILE_SIDE = 32  # In pixels.
# The stem also sees these margins, before and after a tile, in each dimension.
TILE_MARGINS_WITH_POOLING = (5, 2)
TILE_MARGINS_WITHOUT_POOLING = (3, 0)
MAX_TILE_MARGIN = sum(TILE_MARGINS_WITH_POOLING)

BATCH_SIZE = 128
MUON_LEARNING_RATE = 4e-3
ADAM_LEARNING_RATE = 1e-3
PATTERN_LEARNING_RATE = 2e-2
MAX_MUON_RANK = 256  # For larger matrices, Muon costs more time than it saves.

BIT_ENERGY = 0.12  # The sum of squares of one bit's perturbation, over an image with samples from 0 to 1.
# The mark's power is at least this fraction of the autoencoder's reconstruction error. A weaker mark would
# not improve the visual quality.
MIN_POWER_FRACTION = 0.25
NORM_BIAS = 2.5  # In standard deviations, so that ReLU rarely clips and the initial network is nearly linear.
SHORTCUT_GAIN = 0.3  # A strided shortcut is attenuated, because it skips three of every four positions.

# The generator's impulse response is measured in crops of the training images, called probes.
PROBE_COUNT = 32
PROBE_SIDE = 64
IMPULSE_SCALE = 0.1  # Relative to the standard deviation of the latents.


class TileTrainer(nn.Module):
    """Trains a latent pattern for each bit, and a reduced retriever, on a linearization of the generator.

    The response of a deep generator depends on the image. So each step averages the responses of several
    probes, as the retriever will average over the tiles of an image.
    """

    responses: Tensor  # (probes, latent channels, samples of a tile)
    shifts: Tensor  # (latent cells of a tile, samples of a tile)

    def __init__(
        self, model: ImageModel, autoencoder: LatentModel, images: Sequence[Tensor], from_scratch: bool
    ) -> None:
        """Unless `from_scratch` is true, start from the pretrained kernels in the retriever of `model`."""
        super().__init__()
        header = model.header
        device = model.embedder.weight.device
        latent_period = get_latent_period(header)
        self._header = header
        self._images = images
        retriever = _create_tile_retriever(model, from_scratch)
        self.retriever = retriever.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        probes = sample_random_crops(images, 0, PROBE_COUNT, min(PROBE_SIDE, header.side)).to(device)
        self.register_buffer("responses", _measure_impulse_responses(autoencoder, probes, latent_period))
        self.register_buffer("shifts", _create_shift_indices(latent_period).to(device), persistent=False)
        with use_full_precision():
            reconstruction_mse = functional.mse_loss(
                autoencoder.generate(autoencoder.encode(probes)), probes
            ).item()
        payload_power = BIT_ENERGY * header.bits / (3 * header.side**2)
        self._mark_power = max(payload_power, MIN_POWER_FRACTION * reconstruction_mse)

        latent_value_count = header.latent[0] * latent_period**2
        self.patterns = nn.Parameter(
            torch.randn(header.bits, latent_value_count).to(device) / header.bits**0.5
        )
        self.optimizers = self._create_optimizers()

    def compute_step(self, first_image_index: int) -> StepResult:
        """Return the loss of a batch of tiles that starts at `first_image_index`."""
        header = self._header
        device = self.patterns.device
        margins = TILE_MARGINS_WITH_POOLING if header.max_pooling else TILE_MARGINS_WITHOUT_POOLING
        crop_side = TILE_SIDE + sum(margins)
        covers = sample_random_crops(self._images, first_image_index, BATCH_SIZE, crop_side).to(device)
        signs = draw_random_signs(BATCH_SIZE, header.bits, device)

        probe_count = min(PROBE_COUNT // 2, (header.side // TILE_SIDE) ** 2)
        probe_indices = torch.randperm(PROBE_COUNT)[:probe_count]
        marks = self._synthesize_marks(signs @ self.patterns, probe_indices)
        marks = (self._compute_mark_gain(marks) * marks).view(BATCH_SIZE, 3, TILE_SIDE, TILE_SIDE)

        # Averaging over the tiles of an image attenuates its texture, but not its mean color or the
        # crosstalk between bits.
        max_attenuation = header.side / TILE_SIDE
        attenuation = (max_attenuation / 4 ** torch.rand(BATCH_SIZE, 1, 1, 1)).clamp_min(1).to(device)
        covers = covers.mean((2, 3), keepdim=True).lerp(covers, 1 / attenuation)
        stegos = covers + functional.pad(marks, (*margins, *margins), "circular")
        with use_fast_precision(device):
            predicted_signs = self.retriever(stegos.contiguous(memory_format=torch.channels_last))
        return StepResult(functional.mse_loss(predicted_signs, signs))

    @torch.no_grad()
    def transfer_weights(self, model: ImageModel) -> None:
        """Make `model` apply the learned function to each tile. Its later blocks become identities."""
        self._transfer_resnet(model.retriever)
        self._transfer_head(model.retriever)
        self._transfer_patterns(model.embedder)

    def _transfer_resnet(self, retriever: Retriever) -> None:
        tile_state = self.retriever.resnet.state_dict()
        for name, tensor in retriever.resnet.state_dict().items():
            if name in tile_state and tensor.is_floating_point():
                tensor.zero_()
                _select_taps(tensor, tile_state[name].shape).copy_(tile_state[name])
            elif name.endswith("normalization.bias"):
                tensor.zero_()
        for stage in retriever.resnet.encoder.stages:
            for block in stage.layers[1:]:
                block.layer[-1].normalization.weight.zero_()

    def _transfer_head(self, retriever: Retriever) -> None:
        """Fold the batch normalization of the tile retriever's head into the linear head of `retriever`."""
        normalization, linear = self.retriever.head
        weight = linear.weight * (normalization.running_var + normalization.eps).rsqrt()
        bias = linear.bias - weight @ normalization.running_mean
        retriever.head.load_state_dict({"weight": weight, "bias": bias})

    def _transfer_patterns(self, embedder: nn.Linear) -> None:
        """Repeat the pattern of each bit over the whole latent."""
        channel_count, row_count, column_count = self._header.latent
        latent_period = get_latent_period(self._header)
        bit_marks = self._synthesize_marks(self.patterns, torch.arange(PROBE_COUNT))
        gain = self._compute_mark_gain(bit_marks) / self._header.bits**0.5
        tile_patterns = gain * self.patterns.T.view(channel_count, latent_period, latent_period, -1)
        row_indices = torch.arange(row_count) % latent_period
        column_indices = torch.arange(column_count) % latent_period
        embedder.weight.copy_(tile_patterns[:, row_indices][:, :, column_indices].flatten(0, 2))

    def _create_optimizers(self) -> list[Optimizer]:
        muon_parameters = []
        adam_parameters = []
        for parameter in self.retriever.parameters():
            if parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) <= MAX_MUON_RANK:
                muon_parameters.append(parameter)
            else:
                adam_parameters.append(parameter)
        adam_groups = [
            {"params": adam_parameters, "lr": ADAM_LEARNING_RATE},
            {"params": [self.patterns], "lr": PATTERN_LEARNING_RATE},
        ]
        return [Muon(muon_parameters, MUON_LEARNING_RATE), torch.optim.Adam(adam_groups, fused=True)]

    def _synthesize_marks(self, latents: Tensor, probe_indices: Tensor) -> Tensor:
        """Map `latents`, (batch, values), to tiles, (batch, samples), by the mean response of some probes."""
        mean_responses = self.responses[probe_indices].mean(0)
        return latents @ mean_responses[:, self.shifts].flatten(0, 1)

    def _compute_mark_gain(self, marks: Tensor) -> Tensor:
        """Return the factor that scales `marks` to the target power."""
        return (self._mark_power / marks.square().mean()).sqrt()


def get_latent_period(header: ImageModelHeader) -> int:
    """Return the number of latent cells along one side of a tile."""
    return max(1, TILE_SIDE * header.latent[1] // header.side)


def _measure_impulse_responses(autoencoder: LatentModel, probes: Tensor, latent_period: int) -> Tensor:
    """Return a periodic tile's response to each channel of its first cell: (probes, channels, samples)."""
    with use_full_precision():
        latents = autoencoder.encode(probes)
        amplitude = IMPULSE_SCALE * latents.std()
        center_cell = latents.shape[2] // 2
        center_pixel = center_cell * (TILE_SIDE // latent_period)
        window_start = max(0, center_pixel - TILE_SIDE // 2)
        window = slice(window_start, window_start + TILE_SIDE)
        shift = window_start - center_pixel  # This moves the impulse to the first cell of the tile.
        responses = []
        for channel_index in range(latents.shape[1]):
            impulse = torch.zeros_like(latents)
            impulse[:, channel_index, center_cell, center_cell] = amplitude
            central_difference = autoencoder.generate(latents + impulse) - autoencoder.generate(
                latents - impulse
            )
            responses.append(central_difference[..., window, window].roll((shift, shift), (2, 3)))
    return torch.stack(responses, 1).flatten(2) / (2 * amplitude)


def _create_shift_indices(latent_period: int) -> Tensor:
    """Return the sample indices that shift a response from the first cell to each cell: (cells, samples)."""
    sample_indices = torch.arange(3 * TILE_SIDE**2).view(3, TILE_SIDE, TILE_SIDE)
    cell_starts = range(0, TILE_SIDE, TILE_SIDE // latent_period)
    return torch.stack(
        [sample_indices.roll((y, x), (1, 2)).flatten() for y, x in product(cell_starts, cell_starts)]
    )


def _create_tile_retriever(model: ImageModel, from_scratch: bool) -> Retriever:
    """Return a retriever with the first block of each stage, and only the taps that stay inside a tile."""
    header = model.header
    shape = header.retriever.model_copy(update={"depths": (1, 1, 1, 1)})
    retriever = Retriever(shape, header.bits, header.max_pooling)
    resnet = retriever.resnet
    stem = resnet.embedder.embedder.convolution
    stem.padding = (0, 0)
    resnet.embedder.pooler.padding = (0, 0)

    full_size_state = model.retriever.resnet.state_dict()
    for name, layer in list(resnet.named_modules()):
        if hasattr(layer, "convolution"):
            pretrained_kernel = None if from_scratch else full_size_state[f"{name}.convolution.weight"]
            _initialize_layer(layer, pretrained_kernel, is_shortcut=name.endswith("shortcut"))
    if from_scratch:
        _initialize_stem(stem.weight.data, header.max_pooling)
    if header.max_pooling:
        _tie_opposite_channels(stem.weight, 0)
        first_block = resnet.encoder.stages[0].layers[0]
        for layer in (first_block.shortcut, first_block.layer[0]):
            if hasattr(layer, "convolution"):
                _tie_opposite_channels(layer.convolution.weight, 1)

    retriever.head.weight.data *= 0.1
    normalization = nn.BatchNorm1d(shape.hidden_sizes[-1], affine=False)
    retriever.head = nn.Sequential(normalization, retriever.head)  # type: ignore[assignment]
    return retriever


def _initialize_layer(layer: Any, pretrained_kernel: Tensor | None, is_shortcut: bool) -> None:
    """Initialize a ResNet `layer`, a convolution with normalization. A 3×3 kernel shrinks to its stride."""
    convolution = layer.convolution
    stride = convolution.stride
    if convolution.kernel_size == (3, 3):
        layer.convolution = nn.Conv2d(
            convolution.in_channels, convolution.out_channels, kernel_size=stride, stride=stride, bias=False
        )
    kernel = layer.convolution.weight.data
    if pretrained_kernel is None:
        nn.init.orthogonal_(kernel)
        kernel.mul_((2 / len(kernel)) ** 0.5 / kernel.std())
    else:
        kernel.copy_(_select_taps(pretrained_kernel, kernel.shape))
    is_strided_shortcut = is_shortcut and stride != (1, 1)
    nn.init.constant_(layer.normalization.weight, SHORTCUT_GAIN if is_strided_shortcut else 1)
    nn.init.constant_(layer.normalization.bias, NORM_BIAS)


def _initialize_stem(kernel: Tensor, max_pooling: bool) -> None:
    """Turn the random `kernel` into compact filters with no response to a constant color.

    With `max_pooling` few filters are needed, so they favor chroma, where photographs have little texture.
    """
    window_1d = torch.tensor([0, 0.3, 1, 1, 1, 0.3, 0])
    window = window_1d[:, None] * window_1d
    kernel *= window * 0.2 / kernel.std()
    kernel -= window * kernel.sum((2, 3), keepdim=True) / window.sum()
    if max_pooling:
        kernel -= 0.9 * kernel.mean(1, keepdim=True)


def _tie_opposite_channels(weight: Tensor, axis: int) -> None:
    """Constrain the second half of the channels of `weight` along `axis` to be the negative of the first.

    max(f) − max(−f) is an odd function of the image. So texture adds no bias through max pooling. Averaging
    over tiles could not remove such a bias.
    """

    def antisymmetrize_channels(values: Tensor) -> Tensor:
        pair_count = values.shape[axis] // 2
        first_half, second_half, unpaired = values.tensor_split([pair_count, 2 * pair_count], axis)
        return torch.cat([first_half - second_half, second_half - first_half, unpaired], axis) / 2

    weight.data.copy_(2**0.5 * antisymmetrize_channels(weight.data))
    weight.register_hook(antisymmetrize_channels)


def _select_taps(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Return a view of `tensor` with `shape`: all of it, or the taps of a 3×3 kernel from its center on."""
    if tensor.shape == shape:
        return tensor
    return tensor[..., 1 : 1 + shape[2], 1 : 1 + shape[3]]
