"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any

from stegacli.errors import InputError


def import_optional(package: str, extra: str) -> Any:
    """Import `package`, or raise an InputError that names the pip `extra` which installs it."""
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(
            f"this needs {package}, which is not installed", f'In the checkout: pip install ".[{extra}]"'
        ) from error
