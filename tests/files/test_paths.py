import os
from pathlib import PureWindowsPath

from hypothesis import assume, given
from hypothesis import strategies as st

from stegacli.files.paths import find_path_conflict, is_safe_relative_path, make_portable_paths

FRAGMENTS = ["a", "A", "_", ".", " ", ":", "\\", "?", "\n", "-2", "CON", "nul", "com¹", ".txt", "é" * 126]
COMPONENTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=3).map("".join)
PATHS = st.lists(COMPONENTS, min_size=1, max_size=2).map("/".join).filter(is_safe_relative_path)


def assert_valid_windows_name(name):
    assert name.partition(".")[0].rstrip().upper() not in ("CON", "NUL", "COM¹")
    assert not set(name) & set(":?\n")
    assert name[-1] not in ". "
    assert len(os.fsencode(name)) <= 255


@given(st.lists(PATHS, min_size=1, max_size=6))
def test_portable_paths_are_distinct_and_valid_on_windows(paths):
    assume(find_path_conflict(paths) is None)
    portable_paths = list(make_portable_paths(paths).values())
    assert find_path_conflict(portable_paths) is None
    assert list(make_portable_paths(portable_paths).values()) == portable_paths
    for path, portable_path in zip(paths, portable_paths, strict=True):
        windows_path = PureWindowsPath(portable_path)
        assert len(windows_path.parts) == path.count("/") + 1
        assert not windows_path.anchor
        for name in windows_path.parts:
            assert_valid_windows_name(name)


def test_portable_name_is_unchanged_when_converted_names_collide_with_it():
    assert make_portable_paths(["a:b/x", "a_b/x", "a?b/"]) == {
        "a:b/x": "a_b-2/x",
        "a_b/x": "a_b/x",
        "a?b/": "a_b-3/",
    }
