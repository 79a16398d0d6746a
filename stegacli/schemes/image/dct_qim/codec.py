"""The level `jpeg`, which survives recompression and resizing."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from stegacli.coding import lattice
from stegacli.media.image.image_io import Size
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.schemes.image.codec import MarkSearches, RobustEmbedder, RobustImageCodec
from stegacli.schemes.image.dct_qim.band_allocation import (
    CAPACITY_REDUNDANCY,
    LARGE_IMAGE_SIDE,
    MIN_REDUNDANCY,
    get_transmitted_size,
    list_usable_bands,
)
from stegacli.schemes.image.dct_qim.extractor import CIPHER, CODEC_NAME, DctQimExtractor, DctQimMark
from stegacli.schemes.image.dct_qim.ldpc_framing import (
    get_max_ciphertext_bytes,
)
from stegacli.schemes.image.marks import Mark

if TYPE_CHECKING:
    from stegacli.perceptual.perturbation import PerceptualContext


class DctQimCodec(RobustImageCodec):
    """Quantization index modulation (QIM) on a keyed transform of the luma's low DCT frequencies."""

    name = CODEC_NAME
    cipher = CIPHER
    survived_distortions = ("jpeg_50", "resize_55", "brightness_90", "mirror", "turn", "grey")
    use_case = "copies that are not cropped"

    def get_ciphertext_capacity(self, size: Size, channels: int) -> int:
        bands = list_usable_bands(size, get_transmitted_size(size))
        if not bands:
            return 0
        coefficient_count = bands[-1].coefficient_count
        capacity_bytes = lattice.compute_capacity_bytes(int(coefficient_count / CAPACITY_REDUNDANCY))
        if max(size) < LARGE_IMAGE_SIDE:
            return max(capacity_bytes, 0)
        return max(capacity_bytes, get_max_ciphertext_bytes(int(coefficient_count / MIN_REDUNDANCY)))

    def create_searches(self, image: TaggedImage) -> MarkSearches:
        extractor = DctQimExtractor(image)
        return MarkSearches(fast=extractor.search_upright, slow=extractor.search_transformed)

    def create_embedder(
        self,
        cover: TaggedImage,
        ciphertext: bytes,
        secret: bytes,
        context: "PerceptualContext",
        margin_db: float,
    ) -> RobustEmbedder:
        from stegacli.schemes.image.dct_qim.embedder import DctQimEmbedder

        return DctQimEmbedder(cover, ciphertext, secret, context, margin_db)

    def erase_mark(
        self, image: TaggedImage, mark: Mark, get_context: Callable[[], "PerceptualContext"]
    ) -> TaggedImage:
        from stegacli.schemes.image.dct_qim.embedder import erase_qim_mark

        return erase_qim_mark(image, cast(DctQimMark, mark), get_context())
