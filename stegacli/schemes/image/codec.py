"""The interface of an image codec. Each value of --survive selects one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from stegacli.coding.payload_format import PAYLOAD_HEADER_BYTES
from stegacli.crypto.aead import AeadCipher
from stegacli.media.image.image_io import Size
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.schemes.image.marks import Mark

if TYPE_CHECKING:
    from stegacli.perceptual.perturbation import PerceptualContext

# Tries each secret on one image and returns the first mark that authenticates. It may iterate over the
# secrets more than once.
MarkSearch = Callable[[Iterable[bytes]], Mark | None]


class MarkSearches(NamedTuple):
    """A codec's searches of one image. Run `slow` only after the `fast` search of every codec has failed."""

    fast: MarkSearch | None = None
    slow: MarkSearch | None = None


class RobustEmbedder(Protocol):
    """Embeds one ciphertext in one cover, at increasing strengths."""

    # A clause to print after the cover's name, or "". It is set when a candidate is generated.
    warning: str

    def generate_candidates(self) -> Iterator[TaggedImage]:
        """Yield marked images in order of increasing strength."""

    def check_robustness(self, marked: TaggedImage) -> bool:
        """Return whether `marked`, the latest candidate as saved, passes the trial distortions."""


class ImageCodec(ABC):
    """The capacity, search and erasure of one embedding technique.

    Searching must not import torch, so subclasses import their embedding and erasing code lazily.
    """

    name: str  # the value of --survive
    cipher: AeadCipher
    survived_distortions: tuple[str, ...]  # names from `stegacli.media.distortions`
    use_case: str  # a noun phrase for hints
    supports_envelopes = True

    def get_payload_capacity(self, size: Size, channels: int = 3) -> int:
        """Return the capacity of an image of `size`, in bytes of compressed payload."""
        overhead_bytes = self.cipher.overhead_bytes + PAYLOAD_HEADER_BYTES
        return max(0, self.get_ciphertext_capacity(size, channels) - overhead_bytes)

    @abstractmethod
    def get_ciphertext_capacity(self, size: Size, channels: int) -> int:
        """Return the capacity of an image of `size`, in bytes of ciphertext."""

    @abstractmethod
    def create_searches(self, image: TaggedImage) -> MarkSearches:
        """Return the searches for this codec's marks in `image`."""

    @abstractmethod
    def erase_mark(
        self, image: TaggedImage, mark: Mark, get_context: Callable[[], "PerceptualContext"]
    ) -> TaggedImage:
        """Return `image` without `mark`, which one of this codec's searches found in it.

        `get_context` imports torch, so only a codec that needs the context calls it.
        """


class RobustImageCodec(ImageCodec):
    """A codec that embeds with the weakest perturbation that survives its `survived_distortions`."""

    @abstractmethod
    def create_embedder(
        self,
        cover: TaggedImage,
        ciphertext: bytes,
        secret: bytes,
        context: "PerceptualContext",
        margin_db: float,
    ) -> RobustEmbedder:
        """Return an embedder of `ciphertext` in `cover`, with `margin_db` of extra strength if supported."""
