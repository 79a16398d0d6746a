"""Extraction of StegaNeRV's hidden images.

The U-Net decodes an image from any input, so a frame must first match one of the stored fingerprints.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from stegacli.crypto.stream import KeyedStream
from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels
from stegacli.nerv import detail
from stegacli.nerv.shape import VideoShape
from stegacli.schemes.model.decoder import DecoderPart, FrameTiles
from stegacli.schemes.model.layout import ImageTile
from stegacli.schemes.model.steganerv.objectives import convert_to_batch
from stegacli.schemes.model.steganerv.unet import SteganervUnet
from stegacli.training.devices import use_full_precision
from stegacli.training.weights import load_network, serialize_weights

FINGERPRINT_LENGTH = 64
# A root mean square, in levels. It allows for another device that rounds a few samples differently.
MAX_FINGERPRINT_DISTANCE = 0.1
MAX_IMAGE_SIDE = 1088


class FrameFingerprinter:
    """Projects a frame on random sign vectors, which approximately preserves the distance between frames."""

    def __init__(self, shape: VideoShape) -> None:
        self._samples_per_sum = math.ceil(3 * shape.width * shape.height / FINGERPRINT_LENGTH)
        stream = KeyedStream(bytes(32), "frame fingerprint")
        self._signs = torch.from_numpy(stream.draw_signs(FINGERPRINT_LENGTH * self._samples_per_sum))

    def __call__(self, frame: Pixels) -> Tensor:
        """Return the `FINGERPRINT_LENGTH` normalized signed sums of the samples of `frame`."""
        samples = functional.pad(torch.tensor(frame).flatten(), (0, len(self._signs) - frame.size))
        signed_sums = (samples * self._signs).view(FINGERPRINT_LENGTH, -1).sum(1)
        return signed_sums / self._samples_per_sum**0.5


class SteganervExtractor:
    """A `HiddenImageExtractor` for which frame i carries image i modulo the number of images."""

    def __init__(
        self, shape: VideoShape, part: DecoderPart, unet: SteganervUnet, fingerprints: Tensor
    ) -> None:
        self.part = part
        self.tiles = [ImageTile(index, index, 0, 0, *image.size) for index, image in enumerate(part.pictures)]
        self._unet = unet
        self._fingerprints = fingerprints
        self._fingerprinter = FrameFingerprinter(shape)

    def extract_tiles(self, frame: Pixels) -> FrameTiles | None:
        squared_distances = (self._fingerprints - self._fingerprinter(frame)).square().mean(1)
        # The negated comparison also rejects NaN.
        if not squared_distances.min() < MAX_FINGERPRINT_DISTANCE**2:
            return None
        frame_index = int(squared_distances.argmin())
        tile = self.tiles[frame_index % len(self.tiles)]
        return frame_index, [(tile, self.decode_image(frame, frame_index))]

    def decode_image(self, frame: Pixels, frame_index: int) -> Pixels:
        """Return the U-Net's output for `frame`, without a check of its fingerprint."""
        image_size = self.part.pictures[frame_index % len(self.tiles)].size
        device = self._unet.centre.device
        with use_full_precision():
            unet_input = self._unet.preprocess_frames(convert_to_batch(torch.tensor(frame, device=device)))
            levels = 255 * self._unet(unet_input, image_size)[0]
        return detail.round_to_8_bits(levels).byte().permute(1, 2, 0).cpu().numpy()

    def to_tensors(self) -> container.Tensors:
        return serialize_weights(self._unet) | {"fingerprints": self._fingerprints.numpy()}


def load_steganerv_extractor(
    source: Input, shape: VideoShape, part: DecoderPart, tensors: container.Tensors, device: torch.device
) -> SteganervExtractor:
    """Validate the `tensors` of one `part` of the decoder file `source`, and return its extractor."""
    assert part.unet
    expected_shapes = {"fingerprints": (shape.frames, FINGERPRINT_LENGTH)}
    unet = load_network(source, partial(SteganervUnet, part.unet), tensors, expected_shapes, device)
    image_count = len(part.pictures)
    if image_count > shape.frames:
        raise container.create_damage_error(
            source, f"it has {image_count:,} images for {shape.frames:,} frames"
        )
    longest_side = max(max(image.size) for image in part.pictures)
    if longest_side > MAX_IMAGE_SIDE:
        raise container.create_damage_error(
            source, f"an image has a side of {longest_side:,} pixels; expected at most {MAX_IMAGE_SIDE:,}"
        )
    return SteganervExtractor(shape, part, unet, torch.tensor(tensors["fingerprints"]).float())
