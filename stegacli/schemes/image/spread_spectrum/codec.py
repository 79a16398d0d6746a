"""The level `crop`, which survives crops, captions and screenshots."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

from stegacli.media.distortions import EDITS
from stegacli.media.image.image_io import Size
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.schemes.image.codec import MarkSearches, RobustEmbedder, RobustImageCodec
from stegacli.schemes.image.marks import Mark
from stegacli.schemes.image.spread_spectrum.extractor import (
    CIPHER,
    CODEC_NAME,
    SpreadSpectrumMark,
    compute_ciphertext_capacity,
    search_image,
)

if TYPE_CHECKING:
    from stegacli.perceptual.perturbation import PerceptualContext


class SpreadSpectrumCodec(RobustImageCodec):
    """Spread spectrum with a synchronization template. It survives crops, captions and screenshots."""

    name = CODEC_NAME
    cipher = CIPHER
    survived_distortions = ("jpeg_75", "resize_60", *EDITS)
    use_case = "a short text"
    supports_envelopes = False

    def get_ciphertext_capacity(self, size: Size, channels: int) -> int:
        return compute_ciphertext_capacity(size)

    def create_searches(self, image: TaggedImage) -> MarkSearches:
        return MarkSearches(slow=partial(search_image, image))

    def create_embedder(
        self,
        cover: TaggedImage,
        ciphertext: bytes,
        secret: bytes,
        context: "PerceptualContext",
        margin_db: float,
    ) -> RobustEmbedder:
        from stegacli.schemes.image.spread_spectrum.embedder import SpreadSpectrumEmbedder

        return SpreadSpectrumEmbedder(cover, ciphertext, secret, context)

    def erase_mark(
        self, image: TaggedImage, mark: Mark, get_context: Callable[[], "PerceptualContext"]
    ) -> TaggedImage:
        from stegacli.schemes.image.spread_spectrum.eraser import erase_spread_spectrum_mark

        return erase_spread_spectrum_mark(image, cast(SpreadSpectrumMark, mark), get_context())
