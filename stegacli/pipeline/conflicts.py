"""The one check for existing marks that an embedding would destroy or contradict."""

from collections.abc import Sequence

from stegacli.errors import InputError
from stegacli.pipeline.detection import detect_marks
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.protocols import Conflict, Scheme
from stegacli.schemes.registry import get_schemes
from stegacli.schemes.requests import DetectionContext, EmbedRequest


def detect_existing_marks(cover: Carrier, request: EmbedRequest) -> list[Detection]:
    """Search all of `cover` for the marks that `request` can affect, with every secret that the user has."""
    context = DetectionContext(
        request.keyring.include_default_keys(),
        decoder_file=request.model.cover_decoder if request.model else None,
        learned_model=request.image_options.learned_model,
        receipts=request.signature.issuer.existing_receipts if request.signature else None,
        progress=request.progress,
        extract_payload=False,
    )
    return detect_marks(cover, _list_affected_schemes(cover, request), context)


def check_conflicts(cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]) -> list[Conflict]:
    """Return the conflicts that `request.discard` allows, and name them. Without it, any one is an error."""
    conflicts = []
    for scheme in _list_affected_schemes(cover, request):
        if conflict := scheme.find_conflict(cover, request, existing):
            conflicts.append(conflict)
    if conflicts and not request.discard:
        reasons = dict.fromkeys(reason for conflict in conflicts for reason in conflict.reasons)
        raise InputError(f"{cover.source}: {'; and '.join(reasons)}", conflicts[0].hint)
    for conflict in conflicts:
        for note in conflict.notes:
            request.progress.note(note)
    return conflicts


def erase_marks(cover: Carrier, conflicts: Sequence[Conflict]) -> Carrier:
    """Return `cover` without the conflicting marks that can be erased."""
    for conflict in conflicts:
        if conflict.erase:
            cover = conflict.erase(cover)
    return cover


def _list_affected_schemes(cover: Carrier, request: EmbedRequest) -> list[Scheme]:
    return [scheme for scheme in get_schemes(cover.type) if scheme.is_affected_by(request)]
