"""Compare the names that users and stored files depend on with the snapshot public_surface.json.

Internal modules and classes are discovered, never named, so that they can be renamed and moved freely.
After an intended change, rewrite the snapshot with `python tests/test_public_surface.py`.
"""

import dataclasses
import difflib
import inspect
import io
import json
import pkgutil
import re
import tempfile
import typing
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path

import pydantic
import pytest
import torch
import typer
from safetensors import safe_open

import stegacli

SNAPSHOT_PATH = Path(__file__).with_name("public_surface.json")
GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
PACKAGE_DIRECTORY = Path(stegacli.__file__).parent


@cache
def import_package_modules():
    module_names = [module.name for module in pkgutil.walk_packages(stegacli.__path__, "stegacli.")]
    return [import_module(name) for name in module_names if not name.endswith("__main__")]


def is_package_class(value):
    return inspect.isclass(value) and value.__module__.startswith("stegacli.")


def find_module_attributes():
    return [value for module in import_package_modules() for value in vars(module).values()]


@cache
def find_subclasses(base_class):
    """Return the classes of the package that derive from `base_class`, which may be one of them."""
    classes = filter(is_package_class, find_module_attributes())
    return {cls for cls in classes if base_class in cls.__mro__}


def join_sorted(names):
    return ", ".join(sorted(names))


# The command line


@cache
def find_root_command():
    """Return the command of the Typer application that has the most subcommand groups."""
    applications = [value for value in find_module_attributes() if isinstance(value, typer.Typer)]
    root_application = max(applications, key=lambda application: len(application.registered_groups))
    return typer.main.get_command(root_application)


def describe_command_parameter(parameter):
    traits = []
    if parameter.required:
        traits.append("required")
    if parameter.multiple or parameter.nargs == -1:
        traits.append("repeatable")
    if getattr(parameter, "is_flag", False):
        traits.append("flag")
    elif parameter.default is not None:
        traits.append(f"default {parameter.default!r}")
    return f"({', '.join(traits)})" if traits else ""


def describe_command(command, command_path):
    yield command_path
    position = 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            label = f"argument {position} {(parameter.metavar or parameter.name).upper()}"
            position += 1
        else:
            label = " ".join(parameter.opts + parameter.secondary_opts)
        yield " ".join([command_path, *label.split(), describe_command_parameter(parameter)]).rstrip()
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(subcommand, f"{command_path} {name}")


def describe_commands():
    return describe_command(find_root_command(), "stegacli")


def describe_environment_variables():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        yield from re.findall(r"STEGACLI_[A-Z_]+", path.read_text(encoding="utf-8"))


def collect_json_keys(*arguments):
    """Run a command with --json, and return the keys of each line that it prints."""
    stdout = io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(io.StringIO()), suppress(stegacli.StegaError):
        find_root_command().main([*map(str, arguments), "--json"], standalone_mode=False)
    return [join_sorted(json.loads(line)) for line in stdout.getvalue().splitlines()]


def describe_cli_json_keys():
    """Describe the output of the commands that print keys which no result type has."""
    key_option = ["--key", GOLDEN_DIRECTORY / "v1.key"]
    marked_path = GOLDEN_DIRECTORY / "v2.none-level.png"
    unmarked_path = GOLDEN_DIRECTORY / "v1.paper.png"
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEGACLI_HOME", directory)
        patch.delenv("STEGACLI_PASSPHRASE", raising=False)
        missing_path = Path(directory, "missing.png")
        command_lines = {
            "key new": ["key", "new"],
            "key show": ["key", "show"],
            "image-reveal": ["image-reveal", marked_path, unmarked_path, missing_path, *key_option],
            "verify": ["verify", marked_path, missing_path, *key_option],
        }
        for name, arguments in command_lines.items():
            for keys in collect_json_keys(*arguments):
                yield f"{name}: {keys}"


# The Python API


def is_plain_value(value):
    if isinstance(value, tuple):
        return all(map(is_plain_value, value))
    return value is None or isinstance(value, bool | int | float | str | bytes)


def describe_function(function, name):
    yield f"{name}()"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        line = f"{name}({parameter.name}): {parameter.kind.description}"
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            line += f" at {position}"
        if is_plain_value(parameter.default):
            line += f", default {parameter.default!r}"
        elif parameter.default is not parameter.empty:
            line += ", optional"
        yield line


def describe_class(cls, name):
    yield f"{name}: class"
    member_names = {member for base in filter(is_package_class, cls.__mro__) for member in vars(base)}
    for member_name in member_names:
        if member_name.startswith("_") and member_name not in ("__init__", "__call__"):
            continue
        member = inspect.getattr_static(cls, member_name)
        if isinstance(member, property | cached_property):
            yield f"{name}.{member_name}: property"
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield from describe_function(getattr(cls, member_name), f"{name}.{member_name}")


def describe_api():
    for name in stegacli.__all__:
        value = getattr(stegacli, name)
        if inspect.isclass(value):
            yield from describe_class(value, name)
        elif callable(value):
            yield from describe_function(value, name)
        else:
            yield from (f"{name}: {element}" for element in value)


def resolve_annotations(value):
    """Return the annotations of `value`, including those that are imported only for type checking."""
    classes_by_name = {cls.__name__: cls for cls in find_subclasses(object)}
    module_names = vars(inspect.getmodule(value))
    return typing.get_type_hints(value, localns=classes_by_name | module_names)


def describe_dataclasses(annotation, access_path, enclosing_classes=()):
    """Describe each dataclass in `annotation`, with its subclasses and nested dataclasses."""
    for type_argument in typing.get_args(annotation):
        yield from describe_dataclasses(type_argument, access_path, enclosing_classes)
    if not (is_package_class(annotation) and dataclasses.is_dataclass(annotation)):
        return
    for cls in find_subclasses(annotation).difference(enclosing_classes):
        field_names = [field.name for field in dataclasses.fields(cls)]
        yield f"{access_path}: {join_sorted(field_names)}"
        annotations = resolve_annotations(cls)
        for field_name in field_names:
            field_path = f"{access_path}.{field_name}"
            yield from describe_dataclasses(annotations[field_name], field_path, (*enclosing_classes, cls))


def describe_result_fields():
    for name in stegacli.__all__:
        value = getattr(stegacli, name)
        if inspect.isclass(value):
            yield from describe_dataclasses(value, name)
        elif callable(value):
            yield from describe_dataclasses(resolve_annotations(value).get("return"), f"{name}()")


# Stored files


def describe_pydantic_fields():
    for model in find_subclasses(pydantic.BaseModel):
        if model.model_fields:
            yield join_sorted(field.alias or name for name, field in model.model_fields.items())


def find_json_objects(value):
    """Yield every JSON object in `value`, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for element in value:
            yield from find_json_objects(element)


@cache
def read_stored_json_objects():
    """Return the JSON objects in the headers of the golden files and of the shipped weights."""
    json_objects = []
    for path in [*GOLDEN_DIRECTORY.glob("*.safetensors"), *PACKAGE_DIRECTORY.rglob("*.safetensors")]:
        with safe_open(path, "numpy") as file:
            json_objects += find_json_objects(json.loads(file.metadata()["stegacli"]))
    return json_objects


def build_networks(network_class):
    """Yield instances of a stored network: one whose constructor takes nothing, or a header's record."""
    annotations = resolve_annotations(network_class.__init__)
    parameter_types = [annotation for name, annotation in annotations.items() if name != "return"]
    if not parameter_types:
        yield network_class()
    elif len(parameter_types) == 1 and pydantic.BaseModel in inspect.getmro(parameter_types[0]):
        for json_object in read_stored_json_objects():
            try:
                record = parameter_types[0].model_validate_json(json.dumps(json_object))
            except pydantic.ValidationError:
                continue
            yield network_class(record)


def describe_state_dict_keys():
    """Describe each stored network by its keys, with N in place of every layer index."""
    for network_class in find_subclasses(torch.nn.Module):
        with torch.device("meta"):
            keys = {key for network in build_networks(network_class) for key in network.state_dict()}
        if keys:
            yield join_sorted({re.sub(r"\b\d+\b", "N", key) for key in keys})


SECTIONS = {
    "commands": describe_commands,
    "environment_variables": describe_environment_variables,
    "cli_json_keys": describe_cli_json_keys,
    "api": describe_api,
    "result_fields": describe_result_fields,
    "pydantic_fields": describe_pydantic_fields,
    "state_dict_keys": describe_state_dict_keys,
}


def describe_section(section):
    return sorted(set(SECTIONS[section]()))


@pytest.mark.parametrize("section", SECTIONS)
def test_public_surface_matches_snapshot(section):
    expected_lines = json.loads(SNAPSHOT_PATH.read_text(encoding="utf-8"))[section]
    actual_lines = describe_section(section)
    if actual_lines != expected_lines:
        diff = difflib.unified_diff(expected_lines, actual_lines, "snapshot", "package", lineterm="", n=0)
        advice = "If this change is intended, run: python tests/test_public_surface.py"
        pytest.fail("\n".join([*diff, advice]), pytrace=False)


# The library validates these values, not the parser, so they are read from the error for an unknown one.
@pytest.mark.parametrize(
    ("command_line", "choices"),
    [
        ("fit video.mp4 --preset", "fast paper"),
        ("fit video.mp4 --precision", "float16 float32 int8 compact"),
        ("embed video.mp4 --mask", "gradient update none"),
        ("embed video.mp4 --decoder-optimiser", "muon adam"),
        ("embed video.mp4 --public --sign text -o out.mp4 --survive", "upload none"),
        ("image-embed image.png --public --text text --survive", "jpeg crop none"),
        ("image-embed image.png --public --text text --format", "png jpg webp avif heic tif bmp"),
        ("key export --public --for", "images signatures attachments"),
        ("train image-model . --loss", "metameric mse"),
    ],
)
def test_unknown_choice_error_lists_valid_choices(cli, command_line, choices):
    Path("video.mp4").write_bytes((GOLDEN_DIRECTORY / "v1.signed.mp4").read_bytes())
    Path("image.png").write_bytes((GOLDEN_DIRECTORY / "v1.paper.png").read_bytes())
    result = cli(*command_line.split(), "unknown")
    assert result.code == 2
    assert set(choices.split()) <= set(re.findall(r"\w+", result.err)), result.err


def test_unknown_suite_error_lists_valid_suites():
    with pytest.raises(stegacli.InputError) as caught:
        stegacli.run_benchmark(["unknown"])
    suite_names = {"video", "image", "paper", "speed", "upload", "receipts", "covert", "device"}
    assert suite_names <= set(re.findall(r"\w+", caught.value.hint))


if __name__ == "__main__":
    snapshot = {section: describe_section(section) for section in SECTIONS}
    SNAPSHOT_PATH.write_text(json.dumps(snapshot, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
