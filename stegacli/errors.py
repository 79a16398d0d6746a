"""The exceptions that a caller is expected to handle."""


class StegaError(Exception):
    """The base class. `message` is one line that names the file and the cause; `hint` suggests a fix."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


class InputError(StegaError):
    """A file or a setting is invalid."""


class DeviceError(InputError):
    """The selected device cannot run the operation, although another device may."""


class ReadBackError(StegaError):
    """The payload could not be extracted from the result, so no output was written."""

    result: object = None  # the result of the run, if its metrics were computed before the failure


class NothingFoundError(StegaError):
    """The input is valid, but carries no payload for this key or decoder."""


def convert_os_error(path: object, error: OSError) -> InputError:
    return InputError(f"{path}: {error.strerror}", "Check the name and the permissions.")


def format_name_list(names: list[str], max_count: int = 20) -> str:
    """Join the first `max_count` of `names` with commas, and state how many are omitted."""
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text
