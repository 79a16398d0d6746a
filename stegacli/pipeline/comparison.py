"""Comparing extracted images with the originals that --against names."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, get_image_size
from stegacli.metrics import psnr, ssim
from stegacli.schemes.attachments.bundle import AttachmentFiles
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.detections import Detection, get_files
from stegacli.schemes.model.decoder import MIN_MATCH_PSNR_DB, HiddenImageDecoder, HiddenImageMetadata
from stegacli.schemes.model.extracted_images import merge_extracted_images
from stegacli.schemes.model.image_matching import is_original_image, read_comparison_pair
from stegacli.schemes.requests import DetectionContext


@dataclass(frozen=True)
class CheckedPicture:
    name: str
    psnr: float | None = None  # None if there was no original to compare with
    ssim: float | None = None
    matches: bool | None = None  # the original is exactly the image that was hidden
    shrunk: bool | None = None  # it is smaller than the original, at whose size it is measured


@dataclass(frozen=True)
class Comparison:
    images: list[CheckedPicture] = field(default_factory=list)  # every extracted one
    expected_names: list[str] = field(default_factory=list)  # the originals that are not attached exactly
    unknown_names: list[str] = field(default_factory=list)  # those of them that the decoder does not list
    originals: dict[int, Input] = field(default_factory=dict)  # by the index of their image in the decoder


def compare_with_originals(
    detections: Sequence[Detection], originals: Sequence[NamedImage], context: DetectionContext
) -> Comparison:
    files = get_files(detections)
    expected = [original for original in originals if not _is_attached(original, files)]
    expected_names = [original.name for original in expected]
    decoder = context.decoder
    if decoder is None:
        return Comparison(expected_names=expected_names)
    matched, unknown_names = _match_by_name(expected, decoder)
    names = decoder.get_output_names(files)
    extracted = merge_extracted_images(detections).images
    images = [
        _compare_image(names[index], decoder.images[index], extracted[index], matched.get(index))
        for index in context.progress.track("Comparing", sorted(extracted), len(extracted))
    ]
    return Comparison(images, expected_names, unknown_names, matched)


def _is_attached(original: NamedImage, files: AttachmentFiles) -> bool:
    """Return whether one of `files` has exactly the bytes of `original`."""
    size = original.source.get_size()
    return any(len(data) == size and data == original.source.read_prefix(size) for data in files.values())


def _match_by_name(
    originals: list[NamedImage], decoder: HiddenImageDecoder
) -> tuple[dict[int, Input], list[str]]:
    """Pair `originals` with the decoder's images, and return the names of those that are left.

    They are matched by the name that was hidden, then by the revealed name, then by the last path component.
    """
    hidden_names = [image.name for image in decoder.images]
    base_names = [name.rpartition("/")[2] for name in hidden_names]
    matched: dict[int, Input] = {}
    for names in (hidden_names, decoder.get_output_names(), base_names):
        free_indexes: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            if index not in matched:
                free_indexes.setdefault(name, []).append(index)
        unmatched = []
        for original in originals:
            if indexes := free_indexes.get(original.name):
                matched[indexes.pop(0)] = original.source
            else:
                unmatched.append(original)
        originals = unmatched
    return matched, [original.name for original in originals]


def _compare_image(
    name: str, hidden: HiddenImageMetadata, extracted: Pixels, original: Input | None
) -> CheckedPicture:
    if original is None:
        return CheckedPicture(name)
    original_pixels, upscaled = read_comparison_pair(original, extracted)
    psnr_db = psnr(original_pixels, upscaled)
    matches = psnr_db >= MIN_MATCH_PSNR_DB and is_original_image(hidden, original, extracted)
    width, height = get_image_size(original_pixels)
    is_shrunk = hidden.size[0] < width or hidden.size[1] < height
    return CheckedPicture(name, psnr_db, ssim(original_pixels, upscaled), matches, is_shrunk)
