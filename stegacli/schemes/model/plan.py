"""Planning a model's content.

Its schemes share the weights, the precision and the decoder, so they are planned together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stegacli.crypto.envelopes import RecipientKeys
from stegacli.crypto.keyring import is_same_key
from stegacli.crypto.keys import ATTACHMENTS_KEY_PURPOSE, SIGNATURES_KEY_PURPOSE, Key
from stegacli.errors import InputError, format_name_list
from stegacli.files.paths import find_path_conflict
from stegacli.nerv.shape import NetworkShape
from stegacli.schemes.attachments.bundle import AttachmentFiles, pack_files
from stegacli.schemes.model.decoder import HiddenImageExtractor
from stegacli.schemes.model.weight_qim.attachments import ModelAttachments
from stegacli.schemes.model.weight_qim.capacity import get_attachment_capacity_bytes, split_into_chunks
from stegacli.schemes.model.weight_qim.lattice import MAX_BITS_PER_WEIGHT


@dataclass(frozen=True)
class ModelContents:
    """What a model holds, as far as the user's secrets can read it."""

    extractors: Sequence[HiddenImageExtractor] = ()
    signature: tuple[str, Key] | None = None
    attachments: ModelAttachments | None = None
    has_damaged_attachments: bool = False
    has_shading: bool = False  # it is signed, whether or not the signature can be read


@dataclass(frozen=True)
class ModelChanges:
    """What the user asks to add or change."""

    text: str | None = None
    files: AttachmentFiles = field(default_factory=dict)
    key: Key | None = None  # None for a personal key that does not exist yet
    recipients: RecipientKeys | None = None  # of `files`, which are then their envelope
    precision: str | None = None
    has_passphrase: bool = False  # attachments that are kept are then encrypted under `key` too
    is_fine_tuning: bool = False  # hiding the new images changes the weights
    has_hidden_media: bool = False  # there are new images or videos, which get a decoder of their own


@dataclass
class AttachmentPlan:
    kept: ModelAttachments | None = None  # that stay under their secret
    files: AttachmentFiles = field(default_factory=dict)  # for a new secret, including any existing ones
    losses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ModelPlan:
    precision: str
    kept: ModelContents
    text: str | None  # of a new signature
    files: AttachmentFiles  # to encrypt under a new secret
    chunks: list[bytes]  # of all attachments, one for each of the first segments
    rewritten_segment_count: int  # how many of the first segments get new weights
    # Each loss completes "the new model would lose ", and needs --discard.
    attachment_losses: list[str]
    signature_losses: list[str]
    image_losses: list[str]
    notes: list[str]
    decoder_extractors: Sequence[HiddenImageExtractor]  # the existing ones that the new decoder gets
    decoder_opens_files: bool


def plan_model(
    name: str,
    shapes: Sequence[NetworkShape],
    stored_precision: str,
    existing: ModelContents,
    changes: ModelChanges,
) -> ModelPlan:
    """Return what the new model carries. This pure function settles every conflict before any training."""
    attachments = _plan_attachments(name, existing, changes)
    notes = list(attachments.notes)
    all_files = attachments.kept.files if attachments.kept else attachments.files
    packed = pack_files(all_files) if all_files else b""
    precision = _choose_precision(name, shapes, len(packed), stored_precision, changes.precision)
    if precision != (changes.precision or stored_precision):
        notes.append(f"The model is stored in {precision}, which has the capacity for {len(packed):,} bytes.")
    chunks = split_into_chunks(packed, shapes, precision) if packed else []
    rewritten_segment_count = len(chunks) if attachments.files else 0
    if precision != stored_precision or changes.is_fine_tuning:
        rewritten_segment_count = len(shapes)

    text, signature_losses = _plan_signature(existing, changes)
    changes_frames = rewritten_segment_count > 0 or text is not None
    extractors, image_losses = _plan_images(existing.extractors, changes_frames)

    # A decoder is handed to others, so it never opens what two commands have hidden.
    decoder_extractors = () if changes.has_hidden_media else extractors
    decoder_opens_files = _can_decoder_open_files(attachments, changes, bool(decoder_extractors))
    if all_files and not decoder_opens_files and not changes.recipients:
        notes.append("Only their key decrypts the attachments: a decoder reveals only what one command hid.")
    return ModelPlan(
        precision=precision,
        kept=ModelContents(extractors, existing.signature, attachments.kept),
        text=text,
        files=attachments.files,
        chunks=chunks,
        rewritten_segment_count=rewritten_segment_count,
        attachment_losses=attachments.losses,
        signature_losses=signature_losses,
        image_losses=image_losses,
        notes=notes,
        decoder_extractors=decoder_extractors,
        decoder_opens_files=decoder_opens_files,
    )


def _plan_attachments(name: str, existing: ModelContents, changes: ModelChanges) -> AttachmentPlan:
    plan = AttachmentPlan(files=changes.files)
    if existing.has_damaged_attachments:
        plan.losses.append("what is left of its damaged attachments")
    if existing.attachments:
        _plan_existing_attachments(plan, name, existing.attachments, changes)
    if plan.files and changes.key and not changes.recipients:
        changes.key.only_for(ATTACHMENTS_KEY_PURPOSE)  # raises InputError for a key of another purpose
    return plan


def _plan_existing_attachments(
    plan: AttachmentPlan, name: str, existing: ModelAttachments, changes: ModelChanges
) -> None:
    """Record in `plan` whether `existing` is lost, merged with the new files, or kept as it is."""
    key = None if changes.recipients else changes.key
    has_same_key = is_same_key(existing.key, key, ATTACHMENTS_KEY_PURPOSE)
    changes_key = changes.has_passphrase and key is not None and not key.is_public and not has_same_key
    description = f"its attachments ({format_name_list(list(existing.files))})"
    if changes.precision is not None and changes.precision not in MAX_BITS_PER_WEIGHT:
        plan.losses.append(f"{description}, as {changes.precision} has no capacity for them")
    elif changes.files and not has_same_key and not changes_key:
        plan.losses.append(f"{description}, which are encrypted with another key")
    elif changes.files or changes_key:
        replaced_names = [
            path for path, data in existing.files.items() if changes.files.get(path, data) != data
        ]
        if replaced_names:
            plan.losses.append(f"its attachments of the same name ({format_name_list(replaced_names)})")
        plan.files = existing.files | changes.files
        if conflicting_path := find_path_conflict(plan.files):
            raise InputError(
                f"{conflicting_path}: conflicts with the name of an attachment in {name}", "Rename it."
            )
        if changes_key and key:
            plan.notes.append(f"The attachments of {name} are now encrypted with {key.origin}.")
    else:
        plan.kept = existing
        if not has_same_key:
            origin = existing.key.origin if existing.key else "their own key"
            plan.notes.append(f"The attachments of {name} stay encrypted with {origin}.")


def _plan_signature(existing: ModelContents, changes: ModelChanges) -> tuple[str | None, list[str]]:
    """Return the text to sign with, if the model does not have that signature already, and the losses."""
    if changes.text is None:
        return None, []
    if existing.signature is None:
        losses = ["its signature, which is encrypted with another key"] if existing.has_shading else []
        return changes.text, losses
    existing_text, existing_key = existing.signature
    if existing_text != changes.text or not is_same_key(existing_key, changes.key, SIGNATURES_KEY_PURPOSE):
        return changes.text, [f'its signature "{existing_text}"']
    # Without a shading layer the signature is only in the source's frames, and fitting would weaken it.
    return (None if existing.has_shading else changes.text), []


def _plan_images(
    extractors: Sequence[HiddenImageExtractor], changes_frames: bool
) -> tuple[Sequence[HiddenImageExtractor], list[str]]:
    """Return the extractors whose images are kept, and the losses. A U-Net reads only unchanged frames."""
    lost_names = [
        image.name for extractor in extractors if extractor.part.unet for image in extractor.part.pictures
    ]
    if not changes_frames or not lost_names:
        return extractors, []
    loss = f"its hidden images ({format_name_list(lost_names)}), as --preset paper needs the frames unchanged"
    return [extractor for extractor in extractors if not extractor.part.unet], [loss]


def _can_decoder_open_files(
    attachments: AttachmentPlan, changes: ModelChanges, has_existing_images: bool
) -> bool:
    has_existing_files = bool(attachments.kept or attachments.files.keys() - changes.files.keys())
    if not changes.has_hidden_media and not changes.files:
        return has_existing_files
    return bool(changes.files) and not (has_existing_files or has_existing_images or changes.recipients)


def _choose_precision(
    name: str, shapes: Sequence[NetworkShape], required_bytes: int, stored: str, requested: str | None
) -> str:
    """Return `requested`, or else the narrowest precision from `stored` up that holds `required_bytes`."""
    max_bytes = get_attachment_capacity_bytes(shapes, "float32")
    if required_bytes > max_bytes:
        # The excess covers the framing, and each segment's parameters that hold no attachments.
        million_parameters = 1.03 * required_bytes * 8 / MAX_BITS_PER_WEIGHT["float32"] / 1e6 + 0.12 * len(
            shapes
        )
        raise InputError(
            f"{name}: has capacity for {max_bytes:,} bytes of attachments, "
            f"and these take {required_bytes:,} compressed",
            f"Attach less, or fit the video with --size {million_parameters:.2f}M.",
        )
    if requested is None:
        candidates = (stored, "float16", "float32")
        return next(
            precision
            for precision in candidates
            if required_bytes <= get_attachment_capacity_bytes(shapes, precision)
        )
    capacity_bytes = get_attachment_capacity_bytes(shapes, requested)
    if required_bytes > capacity_bytes:
        raise InputError(
            f"{name}: has capacity for {capacity_bytes:,} bytes in {requested}, "
            f"and the attachments take {required_bytes:,}",
            "Leave out --precision.",
        )
    return requested
