"""Validation and conversion of relative paths that are read from a file and joined to a directory."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import PurePosixPath

PathComponents = tuple[str, ...]

MAX_NAME_BYTES = 255  # for one path component, on common file systems
PATH_LENGTH_LIMIT = 4096  # in characters, exclusive
# Windows rejects these characters, or reads them as a separator, a drive or a stream. It drops a final dot.
NONPORTABLE_CHARACTER_PATTERN = re.compile(r'[\x00-\x1f<>:"\\|?*]|[. ]$')
DEVICE_NAME_PATTERN = re.compile(
    r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\.|$)", re.IGNORECASE
)


def is_safe_relative_path(path: str) -> bool:
    """Return whether `path` is within the length limits and cannot escape the directory it is joined to."""
    if len(path) >= PATH_LENGTH_LIMIT:
        return False
    return all(name not in ("", ".", "..") and not _is_name_too_long(name) for name in path.split("/"))


def fold_name(name: str) -> str:
    """Return the form under which macOS and Windows compare names."""
    return unicodedata.normalize("NFC", name).casefold()


class PathSet:
    """Relative paths that can coexist on any file system. A path that ends in / is a directory."""

    def __init__(self) -> None:
        self._file_paths = set[PurePosixPath]()
        self._directory_paths = set[PurePosixPath]()

    def add(self, path: str) -> bool:
        """Add `path`, or return False if it conflicts with a member after case and Unicode folding."""
        folded_path = PurePosixPath(fold_name(path))
        is_file = not path.endswith("/")
        if self._file_paths & {folded_path, *folded_path.parents}:
            return False
        if is_file and folded_path in self._directory_paths:
            return False
        self._directory_paths.update(folded_path.parents)
        if is_file:
            self._file_paths.add(folded_path)
        else:
            self._directory_paths.add(folded_path)
        return True


def find_path_conflict(paths: Iterable[str]) -> str | None:
    """Return the first of `paths` that conflicts with an earlier one, or None."""
    seen_paths = PathSet()
    for path in paths:
        if not seen_paths.add(path):
            return path
    return None


def make_portable_name(name: str) -> str:
    """Return `name`, which is one path component, in a form that is also a regular name on Windows."""
    if DEVICE_NAME_PATTERN.match(name):
        name = f"_{name}"
    while _is_name_too_long(name):
        name = name[:-1]
    return NONPORTABLE_CHARACTER_PATTERN.sub("_", name) or "_"


def make_portable_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map each relative path to a portable one. A path that ends in / is a directory.

    Portable components never change, and no two paths are merged.
    """
    components_by_path = {path: tuple(path.removesuffix("/").split("/")) for path in paths}
    portable_nodes = _rename_tree_nodes(_list_tree_nodes(components_by_path.values()))
    portable_paths = {}
    for path, components in components_by_path.items():
        trailing_slash = "/" if path.endswith("/") else ""
        portable_paths[path] = "/".join(portable_nodes[components]) + trailing_slash
    return portable_paths


def _list_tree_nodes(paths: Iterable[PathComponents]) -> list[PathComponents]:
    """Return each distinct prefix of `paths`, with every parent before its children."""
    nodes: dict[PathComponents, None] = {}
    for components in paths:
        for depth in range(1, len(components) + 1):
            nodes[components[:depth]] = None
    return list(nodes)


def _rename_tree_nodes(nodes: list[PathComponents]) -> dict[PathComponents, PathComponents]:
    """Map each of `nodes` to a portable path. A changed name is numbered if a sibling already has it."""
    used_names = {(node[:-1], fold_name(node[-1])) for node in nodes}
    portable_nodes: dict[PathComponents, PathComponents] = {(): ()}
    # The generators are reused, so that many collisions on one name take linear time.
    name_generators: dict[tuple[PathComponents, str], Iterator[str]] = {}
    for node in nodes:
        parent = node[:-1]
        name = make_portable_name(node[-1])
        if name != node[-1]:
            candidates = name_generators.setdefault((parent, fold_name(name)), _generate_numbered_names(name))
            name = next(candidates)
            while (parent, fold_name(name)) in used_names:
                name = next(candidates)
            used_names.add((parent, fold_name(name)))
        portable_nodes[node] = (*portable_nodes[parent], name)
    return portable_nodes


def _generate_numbered_names(name: str) -> Iterator[str]:
    """Yield a.txt, a-2.txt, a-3.txt and so on."""
    yield name
    stem, suffix = os.path.splitext(name)  # noqa: PTH122, as `name` may not be a valid path
    for number in count(2):
        numbered_name = f"{stem}-{number}{suffix}"
        if _is_name_too_long(numbered_name):  # truncation would remove a trailing number
            numbered_name = f"{number}-{name}"
        yield make_portable_name(numbered_name)


def _is_name_too_long(name: str) -> bool:
    return len(os.fsencode(name)) > MAX_NAME_BYTES
