import errno
import io
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from support import GOLDEN_DIRECTORY, build_command_line, snapshot_files

from stegacli import InputError
from stegacli.files.outputs import Output
from stegacli.files.transaction import OutputRole, OutputTransaction, write_outputs

OLD_FILES = {Path("first"): b"old 1", Path("kept/second"): b"old 2"}
NEW_FILES = {Path(name): b"new" for name in ("first", "created/deep/third", "kept/second", "fourth")}
SYSTEM_CALLS = ("link", "replace", "mkdir", "fsync")


@pytest.fixture(params=["hard links", "no hard links"])
def file_system(request, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", raise_permission_error)
    return request.param


@contextmanager
def intercept_steps(callback):
    """Call `callback` before and after each system call of a commit."""

    def wrap_function(function):
        def call_with_callback(*arguments, **options):
            callback()
            result = function(*arguments, **options)
            callback()
            return result

        return call_with_callback

    with pytest.MonkeyPatch.context() as patch:
        for name in SYSTEM_CALLS:
            patch.setattr(os, name, wrap_function(getattr(os, name)))
        yield


class StepTrigger:
    """A callback for `intercept_steps` that runs `action` at the step with `step_index`."""

    def __init__(self, step_index, action):
        self._step_index = step_index
        self._action = action
        self._step_count = 0

    def __call__(self):
        self._step_count += 1
        if self._step_count == self._step_index + 1:
            self._action()

    @property
    def has_fired(self):
        return self._step_count > self._step_index


def create_old_files(monkeypatch, directory):
    Path(directory, "kept").mkdir(parents=True)
    monkeypatch.chdir(directory)
    for path, data in OLD_FILES.items():
        path.write_bytes(data)


def write_new_files():
    write_outputs({Output.from_destination(path, force=True): data for path, data in NEW_FILES.items()})


def raise_disk_error():
    raise OSError(errno.EIO, "Input/output error")


def raise_interrupt():
    raise KeyboardInterrupt


def send_interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("inject_fault", [raise_disk_error, raise_interrupt, send_interrupt])
def test_fault_at_any_step_leaves_all_old_or_all_new_files(file_system, inject_fault, monkeypatch, tmp_path):
    outcomes = []
    for step_index in count():
        create_old_files(monkeypatch, tmp_path / str(step_index))
        trigger = StepTrigger(step_index, inject_fault)
        has_raised = True
        with suppress(OSError, KeyboardInterrupt), intercept_steps(trigger):
            write_new_files()
            has_raised = False
        files = snapshot_files()
        is_committed = files == NEW_FILES
        outcomes.append(is_committed)
        assert files in (OLD_FILES, NEW_FILES)
        assert Path("created").exists() == is_committed
        if inject_fault is not send_interrupt:  # a deferred signal is raised after the commit
            assert has_raised != is_committed
        if not trigger.has_fired:
            break
    assert len(outcomes) > 30
    assert set(outcomes) == {False, True}


def test_kill_at_any_step_loses_no_file(file_system, monkeypatch, tmp_path):
    create_old_files(monkeypatch, tmp_path / "outputs")
    snapshots = []
    with intercept_steps(lambda: snapshots.append(snapshot_files())):
        write_new_files()
    for snapshot in snapshots:
        for path, data in OLD_FILES.items():
            assert data in snapshot.values()
            if file_system == "hard links":
                assert snapshot[path] in (data, b"new")


def test_failed_rollback_keeps_the_backups(monkeypatch, tmp_path):
    create_old_files(monkeypatch, tmp_path / "outputs")
    original_replace = os.replace
    call_indices = count()

    def replace_only_once(*paths):
        if next(call_indices) > 0:
            raise_disk_error()
        original_replace(*paths)

    monkeypatch.setattr(os, "replace", replace_only_once)
    with pytest.raises(InputError, match="could not be rolled back"):
        write_new_files()
    assert [path.read_bytes() for path in Path().glob(".stegacli-*/*/first")] == [b"old 1"]


SIGNALED_COMMIT_SCRIPT = """
import os, sys
from stegacli.files.outputs import Output
from stegacli.files.transaction import write_outputs

original_replace = os.replace

def replace_and_send_signal(*paths):
    original_replace(*paths)
    os.kill(os.getpid(), int(sys.argv[1]))

os.replace = replace_and_send_signal
write_outputs({Output.from_destination(name, force=True): b"new" for name in "abc"})
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_terminates_the_process_only_after_the_commit(signal_number):
    for name in "abc":
        Path(name).write_text("old")
    command_line = [sys.executable, "-c", SIGNALED_COMMIT_SCRIPT, str(int(signal_number))]
    process = subprocess.run(command_line, capture_output=True)
    assert process.returncode == -signal_number
    assert snapshot_files() == {Path(name): b"new" for name in "abc"}


def test_exception_before_the_commit_leaves_only_the_old_file():
    Path("old").write_text("old")
    with pytest.raises(KeyboardInterrupt), OutputTransaction() as transaction:
        transaction.add_file(Output.from_destination("old", force=True)).write_text("half")
        transaction.add_file(Output.from_destination("new/file", force=False))
        raise KeyboardInterrupt
    assert list(Path().iterdir()) == [Path("old")]
    assert Path("old").read_text() == "old"


def test_file_created_concurrently_at_any_step_is_not_overwritten(file_system, monkeypatch, tmp_path):
    expected_files_by_writer = {
        "concurrent": {Path("late"): b"concurrent"},
        "transaction": {Path("early"): b"transaction", Path("late"): b"transaction"},
    }
    successful_writers = []

    def create_concurrent_file():
        with suppress(FileExistsError), Path("late").open("x") as file:
            file.write("concurrent")
            successful_writers.append("concurrent")

    for step_index in range(14):
        directory = tmp_path / str(step_index)
        directory.mkdir()
        monkeypatch.chdir(directory)
        successful_writers.clear()
        contents = {Output.from_destination(name, force=False): b"transaction" for name in ("early", "late")}
        with suppress(InputError), intercept_steps(StepTrigger(step_index, create_concurrent_file)):
            write_outputs(contents)
            successful_writers.append("transaction")
        assert len(successful_writers) == 1
        assert snapshot_files() == expected_files_by_writer[successful_writers[0]]


def test_two_outputs_with_one_path_are_rejected():
    Path("link").symlink_to(".")
    with pytest.raises(InputError, match="two outputs"):
        write_outputs({Output.from_destination(name, force=True): b"new" for name in ("a", "link/a")})
    assert not Path("a").exists()


def test_stream_failure_rolls_back_outputs_but_not_prerequisites():
    class FailingStream(io.BytesIO):
        def write(self, _):
            raise_disk_error()

    Path("output").write_text("old")
    with pytest.raises(OSError), OutputTransaction() as transaction:
        transaction.add_bytes(Output.from_destination(FailingStream(), force=False), b"data")
        for role in OutputRole:
            transaction.add_bytes(Output.from_destination(role.name.lower(), force=True), b"new", role)
    assert snapshot_files() == {Path("output"): b"old", Path("prerequisite"): b"new"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_stdout_write_error_reports_which_files_were_written():
    def run_with_full_stdout(*arguments):
        environment = os.environ | {"PYTHONUNBUFFERED": ""}
        with Path("/dev/full").open("w") as full_device:
            process = subprocess.run(
                build_command_line(*arguments),
                stdout=full_device,
                stderr=subprocess.PIPE,
                text=True,
                env=environment,
            )
        assert process.returncode == 2
        assert len(process.stderr.splitlines()) == 2
        return process.stderr

    assert "written before the error: a.key" in run_with_full_stdout("key", "new", "-o", "a.key")
    key_path = GOLDEN_DIRECTORY / "v1.key"
    assert "No output file was changed" in run_with_full_stdout("key", "show", "--key", key_path)
