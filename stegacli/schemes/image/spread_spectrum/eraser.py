"""Erases a spread-spectrum mark, given its key."""

import numpy as np
import torch
from scipy import ndimage

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.perceptual.cost import compute_batch_luma
from stegacli.perceptual.perturbation import PerceptualContext, PerturbationSolver, apply_perturbation
from stegacli.schemes.image.spread_spectrum import extractor
from stegacli.schemes.image.spread_spectrum.canvas import MAX_FREQUENCY, PILOT_COUNT, KeyedCanvas
from stegacli.schemes.image.spread_spectrum.embedder import (
    MASKING_EXPONENT,
    SpreadSpectrumProjection,
    encode_signs,
)
from stegacli.schemes.image.spread_spectrum.pages import MID_GREY, suppress_ink
from stegacli.schemes.image.spread_spectrum.whitening import whiten_luma

CANCELLATION_ROUND_COUNT = 5
# Each round subtracts this fraction of the mark that remains.
CANCELLATION_FRACTION = 0.7
# The mark's local strength is a Gaussian-weighted mean with this sigma, in pixels.
SMOOTHING_SIGMA = 24
# The detector's response is measured by adding the mark's pattern at this standard deviation, in levels.
PROBE_STD = 0.2
# The local response is at least this fraction of its mean, which bounds the subtracted amplitude.
MIN_RESPONSE_FRACTION = 0.2


def erase_spread_spectrum_mark(
    image: TaggedImage, mark: extractor.SpreadSpectrumMark, context: PerceptualContext
) -> TaggedImage:
    """Return `image` without `mark`. On a page of text, the paper is made uniform."""
    change = MID_GREY - suppress_ink(mark.luma) if mark.is_on_paper else _compute_cancellation(mark, context)
    marked_region = image.crop_region(mark.region)
    width, height = marked_region.size
    upscaled_change = torch.nn.functional.interpolate(
        torch.tensor(change)[None, None], scale_factor=mark.downscale_factor, mode="bicubic"
    )
    perturbation = upscaled_change[..., :height, :width].expand(-1, 3, -1, -1)
    return image.replace_regions([(mark.region, apply_perturbation(marked_region, perturbation))])


def _compute_cancellation(mark: extractor.SpreadSpectrumMark, context: PerceptualContext) -> FloatArray:
    """Return the change to `mark.luma` that cancels the bits and the pilots locally, and so in every crop."""
    luma = mark.transform.warp_to_canvas(mark.luma)
    signs = encode_signs(extractor.CIPHER.encrypt(mark.secret, mark.packed))
    projection = SpreadSpectrumProjection(KeyedCanvas(mark.secret), luma, len(signs))
    aligned_image = TaggedImage(luma.clip(1, 254).astype(np.uint8)[..., None])
    solver = PerturbationSolver(aligned_image, projection, context, MASKING_EXPONENT)
    is_inside_image = mark.transform.warp_to_canvas(np.zeros_like(mark.luma)) == 0

    def correlate_locally(plane: FloatArray, template: FloatArray) -> FloatArray:
        products = whiten_luma(plane, MAX_FREQUENCY) * template
        return ndimage.gaussian_filter(products * is_inside_image, SMOOTHING_SIGMA)

    bit_displacements = np.pad(signs, (0, PILOT_COUNT))
    pilot_displacements = np.pad(np.ones(PILOT_COUNT, np.float32), (len(signs), 0))
    change = np.zeros_like(luma)
    for displacements in (bit_displacements, pilot_displacements):
        template = projection.backproject_values(displacements, luma.shape[::-1])
        probe = compute_batch_luma(solver.solve_perturbation(displacements)).cpu().numpy()
        probe *= PROBE_STD / probe.std()
        for _ in range(CANCELLATION_ROUND_COUNT):
            correlation = correlate_locally(luma + change, template)
            response = correlate_locally(luma + change + probe, template) - correlation
            response = np.maximum(response, MIN_RESPONSE_FRACTION * response.mean())
            change -= CANCELLATION_FRACTION * correlation / response * probe
    return mark.transform.warp_from_canvas(change, mark.luma.shape)
