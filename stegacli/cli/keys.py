"""The key commands, and the options that select a secret."""

import getpass
import os
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

import stegacli
from stegacli.cli import options
from stegacli.cli.formatting import format_table
from stegacli.cli.options import SECRET_PANEL
from stegacli.cli.parsing import CommandRegistry, OptionGroup, make_flag, make_option, make_output_option
from stegacli.cli.terminal import print_lines
from stegacli.errors import InputError
from stegacli.files.inputs import STDIO_PATH

if TYPE_CHECKING:
    from stegacli.crypto.keys import Key

PASSPHRASE_VARIABLE = "STEGACLI_PASSPHRASE"

KEY_OPTION = make_option("--key", "A key file, in place of your personal key.", "FILE", panel=SECRET_PANEL)
PASSPHRASE_FLAG = make_flag(
    "--passphrase", f"Ask for a passphrase. Scripts can set {PASSPHRASE_VARIABLE}.", panel=SECRET_PANEL
)
PUBLIC_FLAG = make_flag("--public", "The key that everyone with stegacli has.", panel=SECRET_PANEL)
# Commands that need a private key still parse --public, so that they can explain why they reject it.
HIDDEN_PUBLIC_FLAG = typer.Option(False, "--public", hidden=True)

commands = CommandRegistry(help="Make, show and hand out keys.")


@dataclass(frozen=True)
class SecretSelection:
    """The values of --key, --passphrase and --public. If none is set, the personal key applies."""

    key_path: str | None
    should_prompt: bool
    is_public: bool

    def resolve_key(self, *, confirm: bool = False) -> "Key | None":
        """Return the selected key, derived from the passphrase if necessary, or None for the personal key."""
        if self.should_prompt and (self.key_path is not None or self.is_public):
            raise _make_conflict_error()
        key = self.load_explicit_key()
        if key is not None:
            return key
        passphrase = self.read_passphrase(confirm=confirm)
        if passphrase is None:
            return None
        return stegacli.Key.from_passphrase(passphrase)

    def load_explicit_key(self) -> "Key | None":
        """Return the key of --key or --public, or None.

        Commands that use a decoder pass this key and the passphrase separately, because the passphrase also
        encrypts the decoder.
        """
        if self.key_path is not None and self.is_public:
            raise _make_conflict_error()
        if self.key_path is not None:
            return stegacli.Key.load(self.key_path)
        return stegacli.Key.public() if self.is_public else None

    def read_passphrase(self, *, confirm: bool = False) -> str | None:
        """Return the passphrase from the environment, or else from a prompt, which `confirm` repeats."""
        # An empty variable counts as a passphrase, which the library rejects. Treating it as unset would
        # let a script write an unencrypted file by mistake.
        passphrase = os.environ.get(PASSPHRASE_VARIABLE)
        if passphrase is None and self.should_prompt:
            return _prompt_for_passphrase(confirm)
        return passphrase


def _prompt_for_passphrase(confirm: bool) -> str:
    try:
        # Without a terminal, getpass warns and then reads stdin, which may contain the payload.
        with warnings.catch_warnings(action="error", category=getpass.GetPassWarning):
            passphrase = getpass.getpass("Passphrase: ")
            if confirm and getpass.getpass("Again: ") != passphrase:
                raise InputError("the two passphrases differ", "Try again.")
    except (getpass.GetPassWarning, EOFError) as error:
        raise InputError(
            "there is no terminal to ask for a passphrase", f"Set {PASSPHRASE_VARIABLE}."
        ) from error
    return passphrase


def _make_conflict_error() -> InputError:
    return InputError("more than one secret is given", "Use one of --key, --passphrase and --public.")


def _select_any_secret(
    key_path: str | None = KEY_OPTION, should_prompt: bool = PASSPHRASE_FLAG, is_public: bool = PUBLIC_FLAG
) -> SecretSelection:
    return SecretSelection(key_path, should_prompt, is_public)


def _select_private_secret(
    key_path: str | None = KEY_OPTION,
    should_prompt: bool = PASSPHRASE_FLAG,
    is_public: bool = HIDDEN_PUBLIC_FLAG,
) -> SecretSelection:
    return SecretSelection(key_path, should_prompt, is_public)


AnySecret = Annotated[SecretSelection, OptionGroup(_select_any_secret)]
PrivateSecret = Annotated[SecretSelection, OptionGroup(_select_private_secret)]


@commands.command("new")
def create_key(
    reporter: options.Reporter,
    output: str | None = make_output_option("The default is your personal key.", "FILE"),
    force: bool = options.FORCE,
) -> None:
    """Make a random key."""
    from stegacli.crypto.keys import get_personal_key_path

    key = stegacli.Key.new()
    key_path = output or str(get_personal_key_path())
    key.save(key_path, force=force)
    lines = []
    if output != STDIO_PATH:
        lines.append(f"Wrote {key_path}. Back it up: data encrypted with it cannot be read without it.")
    reporter.report_result(None, *lines, key=key_path, address=key.address, fingerprints=key.fingerprints)


@commands.command("show")
def show_key(secret: PrivateSecret, reporter: options.Reporter) -> None:
    """Say where the key is, and give its address and fingerprints. The secret itself is not shown."""
    key = _load_existing_key(secret)
    rows = [("key", key.origin), ("address", key.address), *key.fingerprints.items()]
    reporter.report_result(
        None, *format_table(rows), key=key.origin, address=key.address, fingerprints=key.fingerprints
    )


@commands.command("export")
def export_key(
    secret: PrivateSecret,
    purposes: Annotated[
        list[str], typer.Option("--for", help="images, signatures or attachments. Repeatable.")
    ],
    output: str = make_output_option("Or - for stdout.", "FILE", default=STDIO_PATH),
    force: bool = options.FORCE,
) -> None:
    """Write a key for some purposes. Whoever has it can read and write for those, and for no other."""
    unique_purposes = list(dict.fromkeys(purposes))
    key = _load_existing_key(secret)
    if key.passphrase and "attachments" in unique_purposes:
        raise InputError(
            "--for attachments cannot use a passphrase, which derives a different key for each model",
            "Attach the files under a key file, and export that.",
        )
    key.only_for(*unique_purposes).save(output, force=force)
    if output != STDIO_PATH:
        print_lines(f"Wrote {output}, a key for {' and '.join(unique_purposes)}.")


def _load_existing_key(secret: SecretSelection) -> "Key":
    """Return the selected key or the personal key. Unlike `Key.personal`, never create one."""
    from stegacli.crypto.keys import get_personal_key_path

    key = secret.resolve_key()
    if key is not None:
        return key
    personal_key_path = get_personal_key_path()
    if not personal_key_path.exists():
        raise InputError(
            f"{personal_key_path}: there is no personal key yet", "Make one with stegacli key new."
        )
    return stegacli.Key.load(personal_key_path)
