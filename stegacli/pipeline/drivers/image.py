"""Writing an image."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.files.transaction import OutputTransaction
from stegacli.media.image.covers import read_cover
from stegacli.media.image.tagged_image import ImageFormat, TaggedImage
from stegacli.pipeline.drivers.protocol import Candidate, Driver, EmbedderFactory
from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, ImageCarrier
from stegacli.schemes.protocols import ImageEmbedder


class _NoteBuffer(Progress):
    def __init__(self) -> None:
        self.notes: dict[str, None] = {}

    def note(self, text: str) -> None:
        self.notes[text] = None


@dataclass(frozen=True)
class ImageDriver(Driver):
    """Reads one cover for copies in `image_format`, and writes them."""

    image_format: ImageFormat
    keep_private: bool
    progress: Progress
    # The file that is named, and the hint, if the format cannot hold the cover's transparency.
    error_name: object
    transparency_hint: str
    # A note on what the copy omits is shown once, and only if the copy is written.
    _cover_notes: _NoteBuffer = field(default_factory=_NoteBuffer)

    def open_cover(self, source: Input) -> ImageCarrier:
        return ImageCarrier(source, self._read_cover)

    def start_writing(self, cover: Carrier, transaction: OutputTransaction) -> None:
        for note in self._cover_notes.notes:
            self.progress.note(note)

    def write_candidates(
        self, cover: Carrier, create_embedders: EmbedderFactory, temporary_path: Path
    ) -> Iterator[Candidate]:
        # An image's embedder also encodes it, so a copy has exactly one.
        (embedder,) = create_embedders()
        for copy in cast(ImageEmbedder, embedder).embed_image(cast(ImageCarrier, cover)):
            temporary_path.write_bytes(copy.source.read_prefix(copy.source.get_size()))
            yield Candidate(copy, [embedder])

    def _read_cover(self, source: Input) -> TaggedImage:
        image = read_cover(source, self.image_format, self.keep_private, self._cover_notes)
        if not self.image_format.supports_alpha and image.alpha is not None and image.alpha.min() < 255:
            raise InputError(
                f"{self.error_name}: {self.image_format.name} cannot keep the transparency",
                self.transparency_hint,
            )
        return image
