"""The interface of a driver."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stegacli.files.transaction import OutputTransaction
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.protocols import Embedder

EmbedderFactory = Callable[[], Sequence[Embedder]]


@dataclass(frozen=True)
class Candidate:
    """A copy in its temporary file, which has yet to be read back."""

    copy: Carrier
    embedders: Sequence[Embedder]


class Driver(Protocol):
    def start_writing(self, cover: Carrier, transaction: OutputTransaction) -> None:
        """Do what precedes the first copy of `cover`. All checks have passed."""

    def write_candidates(
        self, cover: Carrier, create_embedders: EmbedderFactory, temporary_path: Path
    ) -> Iterator[Candidate]:
        """Write one copy to `temporary_path`. Each further candidate replaces one that did not read back."""
