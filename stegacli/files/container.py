"""The container format of every stored file: safetensors, with a JSON header and CRC-32 checksums."""

import io
import json
import math
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import pydantic
import safetensors.numpy
from numpy.typing import NDArray

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.files.suffixes import MODEL_SUFFIX

Tensors = dict[str, NDArray[Any]]
TensorShapes = Mapping[str, tuple[int | None, ...]]
DamageHandler = Callable[[InputError], None]  # if it returns, the damaged tensor is used

HEADER_KEY = "stegacli"
CHECKSUMS_KEY = "stegacli.crc32"
# A safetensors file is the length of its JSON table, the table, and the tensor data.
TABLE_LENGTH_BYTES = 8
TABLE_ALIGNMENT_BYTES = 8
MAX_HEADER_BYTES = 32 << 20
MAX_READ_BYTES = 2 << 30  # the limit for a single read


class HeaderRecord(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A part of a header. Its constraints are validated on construction, and so also on loading."""


class ContainerHeader(HeaderRecord, frozen=True):
    kind: str
    version: int


HeaderType = TypeVar("HeaderType", bound=ContainerHeader)


def is_safetensors(source: Input) -> bool:
    prefix = b"" if source.is_directory else source.read_prefix(10)
    # The high four bytes of the table length are zero, and the JSON table follows them.
    has_signature = prefix[4:9] == b"\0\0\0\0{"
    return has_signature or source.path.suffix.lower() == MODEL_SUFFIX


def serialize_tensors(header: ContainerHeader | None, tensors: Tensors) -> bytes:
    """Return the bytes of a container, or of a plain safetensors file if `header` is None."""
    if header is None:
        # safetensors ignores strides, so it corrupts arrays that are not C-contiguous.
        contiguous_tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        return safetensors.numpy.save(contiguous_tensors)
    body = io.BytesIO()
    table = _write_body(body, header, [tensors])
    return table + body.getbuffer()


def write_tensor_groups(path: Path, header: ContainerHeader, tensor_groups: Iterable[Tensors]) -> None:
    """Write a container to `path`, with only one of `tensor_groups` in memory at a time."""
    with tempfile.TemporaryFile(dir=path.resolve().parent) as body:
        table = _write_body(body, header, tensor_groups)
        body.seek(0)
        with path.open("wb") as file:
            file.write(table)
            shutil.copyfileobj(body, file)


def read_base_header(source: Input) -> ContainerHeader:
    """Return the kind and version of a container, ignoring its other header fields."""
    base_header, _ = _read_metadata(source)
    return base_header


def read_header(source: Input, header_type: type[HeaderType]) -> HeaderType:
    """Parse the header, which must have the default kind of `header_type` and no later version."""
    expected_kind = header_type.model_fields["kind"].default
    max_version = header_type.model_fields["version"].default
    base_header, metadata = _read_metadata(source)
    if base_header.kind != expected_kind:
        raise InputError(
            f"{source}: its kind is {base_header.kind}, not {expected_kind}",
            f"Give the {expected_kind} file here.",
        )
    if base_header.version > max_version:
        raise InputError(
            f"{source}: has format version {base_header.version}; expected at most {max_version}",
            "Upgrade stegacli to read it.",
        )
    try:
        return header_type.model_validate_json(metadata[HEADER_KEY])
    except pydantic.ValidationError as error:
        field_path = ".".join(map(str, error.errors()[0]["loc"])) or "the header"
        # The ValidationError is not chained, because its message would quote secret fields.
        raise create_damage_error(source, f"{field_path} is not valid") from None


def load_file(source: Input, header_type: type[HeaderType]) -> tuple[HeaderType, Tensors]:
    """Return the header and all tensors of a container, after verifying their checksums."""
    header = read_header(source, header_type)
    if source.get_size() > MAX_READ_BYTES:
        raise create_damage_error(source, f"it is larger than {MAX_READ_BYTES >> 30} GB")
    with _convert_parse_errors(source), source.open() as file:
        tensors = safetensors.numpy.load(file.read())
        _, metadata = _read_metadata(source)
        _verify_checksums(source, metadata, tensors.keys(), tensors)
    return header, tensors


def read_tensor_shapes(source: Input) -> dict[str, tuple[int, ...]]:
    with _convert_parse_errors(source), safetensors.safe_open(source.readable_path, "numpy") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}


def read_tensors(source: Input, names: Collection[str], on_damage: DamageHandler | None = None) -> Tensors:
    """Return the tensors with these `names`. Each call reopens the file, so that no data stays mapped."""
    with _convert_parse_errors(source), safetensors.safe_open(source.readable_path, "numpy") as file:
        element_count = sum(math.prod(file.get_slice(name).get_shape()) for name in names)
        if 2 * element_count > MAX_READ_BYTES:  # the size is estimated at two bytes per element
            raise create_damage_error(source, f"a segment is larger than {MAX_READ_BYTES >> 30} GB")
        tensors = {name: file.get_tensor(name) for name in names}
        _verify_checksums(source, file.metadata(), file.offset_keys(), tensors, on_damage)
    return tensors


def check_shapes(source: Input, tensors: Tensors, expected_shapes: TensorShapes) -> None:
    """Require exactly the tensors in `expected_shapes`, all finite. A dimension of None has any length."""
    mismatched_names = tensors.keys() ^ expected_shapes.keys()
    if mismatched_names:
        raise create_damage_error(source, f"tensor {min(mismatched_names)} is missing or unknown")
    for name, tensor in tensors.items():
        if not _matches_shape(tensor.shape, expected_shapes[name]):
            expected_text = str(expected_shapes[name]).replace("None", "any")
            raise create_damage_error(
                source, f"tensor {name} has the wrong shape {tensor.shape}; expected {expected_text}"
            )
        if tensor.dtype.kind not in "fiu" or not np.isfinite(tensor).all():
            raise create_damage_error(source, f"tensor {name} holds values that are not numbers")


def create_damage_error(source: Input, cause: str) -> InputError:
    return InputError(f"{source}: is damaged: {cause}", "Copy or download it again.")


def _matches_shape(actual_shape: tuple[int, ...], expected_shape: tuple[int | None, ...]) -> bool:
    if len(actual_shape) != len(expected_shape):
        return False
    dimensions = zip(actual_shape, expected_shape, strict=True)
    return all(expected in (None, actual) for actual, expected in dimensions)


def _write_body(body: IO[bytes], header: ContainerHeader, tensor_groups: Iterable[Tensors]) -> bytes:
    """Write the data of `tensor_groups` to `body`, and return the merged table that must precede it."""
    entries = {}
    tensor_checksums = {}
    for tensors in tensor_groups:
        data = memoryview(serialize_tensors(None, tensors))
        data_offset = TABLE_LENGTH_BYTES + int.from_bytes(data[:TABLE_LENGTH_BYTES], "little")
        group_entries = json.loads(bytes(data[TABLE_LENGTH_BYTES:data_offset]))
        for name, entry in group_entries.items():
            body_offsets = [body.tell() + offset for offset in entry["data_offsets"]]
            entries[name] = entry | {"data_offsets": body_offsets}
            tensor_checksums[name] = _compute_tensor_checksum(name, tensors[name])
        body.write(data[data_offset:])
    return _serialize_table(header, entries, tensor_checksums)


def _serialize_table(
    header: ContainerHeader, entries: dict[str, Any], tensor_checksums: Mapping[str, str]
) -> bytes:
    header_text = header.model_dump_json()
    checksums = [_compute_header_checksum(header_text)]
    checksums += [tensor_checksums[name] for name in sorted(entries)]
    metadata = {HEADER_KEY: header_text, CHECKSUMS_KEY: " ".join(checksums)}
    table_text = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":"), ensure_ascii=False)
    table = table_text.encode()
    table += b" " * (-len(table) % TABLE_ALIGNMENT_BYTES)
    return len(table).to_bytes(TABLE_LENGTH_BYTES, "little") + table


def _compute_header_checksum(header_text: str) -> str:
    return f"{zlib.crc32(header_text.encode()):08x}"


def _compute_tensor_checksum(name: str, tensor: NDArray[Any]) -> str:
    """Return a checksum that covers the name, dtype and shape as well as the data."""
    description = f"{name} {tensor.dtype.str} {list(tensor.shape)}"
    description_checksum = zlib.crc32(description.encode())
    return f"{zlib.crc32(np.ascontiguousarray(tensor).data, description_checksum):08x}"


def _verify_checksums(
    source: Input,
    metadata: Mapping[str, str],
    all_names: Iterable[str],
    tensors: Tensors,
    on_damage: DamageHandler | None = None,
) -> None:
    """Verify the header and `tensors`, which are a subset of the file's `all_names`."""
    if CHECKSUMS_KEY not in metadata:  # files from 0.3.0 and earlier have no checksums
        return
    header_checksum, *tensor_checksums = metadata[CHECKSUMS_KEY].split(" ")
    if header_checksum != _compute_header_checksum(metadata[HEADER_KEY]):
        raise create_damage_error(source, "its header does not match its checksum")
    expected_checksums = dict(zip(sorted(all_names), tensor_checksums, strict=False))
    for name, tensor in tensors.items():
        if expected_checksums.get(name) != _compute_tensor_checksum(name, tensor):
            error = create_damage_error(source, f"tensor {name} does not match its checksum")
            if on_damage is None:
                raise error
            on_damage(error)


@contextmanager
def _convert_parse_errors(source: Input) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise create_damage_error(source, "it is cut off, or its tensors do not match its header") from error


def _read_metadata(source: Input) -> tuple[ContainerHeader, dict[str, str]]:
    """Return the base header and the safetensors metadata that contains it."""
    if source.is_directory:
        raise _create_unknown_format_error(source)
    table_length = int.from_bytes(source.read_prefix(TABLE_LENGTH_BYTES), "little")
    if not 0 < table_length <= MAX_HEADER_BYTES:
        raise _create_unknown_format_error(source)
    try:
        table = json.loads(source.read_prefix(TABLE_LENGTH_BYTES + table_length)[TABLE_LENGTH_BYTES:])
    except (ValueError, RecursionError) as error:
        raise create_damage_error(source, "its header is cut off or unreadable") from error
    try:
        metadata = table["__metadata__"]
        return ContainerHeader.model_validate_json(metadata[HEADER_KEY], extra="ignore"), metadata
    except (KeyError, TypeError, ValueError):
        raise _create_unknown_format_error(source) from None


def _create_unknown_format_error(source: Input) -> InputError:
    return InputError(
        f"{source}: is not a file made by stegacli", "Models and decoders come from stegacli fit and embed."
    )
