"""From presets, files and flags to one checked `Settings`. In between, settings are flat: `{"train.epochs": 5}`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput, suggest

Flat = dict[str, Any]

FILE_VERSION = 1
_MAX_FILE_BYTES = 1 << 20
_WITHOUT_OUR_ADDITIONS = {"diffusion.source": 0, "model.node_dropout": 0, "train.consistency": 0}


@dataclass(frozen=True)
class Choices:
    """What the user asked for. Later wins: defaults, preset, file, flags."""

    preset: str = "tuned"
    file: Flat = field(default_factory=dict)
    flags: Flat = field(default_factory=dict)

    @classmethod
    def parse(cls, preset: str, file: Path | None, assignments: Sequence[str], named: Mapping[str, Any]) -> "Choices":
        """`named` holds the settings that have flags of their own, with None for those not given."""
        flags = {key: value for key, value in named.items() if value is not None}
        flags.update(map(_parse_assignment, assignments))
        choices = cls(preset, read_file(file) if file else {}, flags)
        choices.settings(choices.source)
        return choices

    @property
    def source(self) -> str:
        return str((self.file | self.flags).get("data.source", Settings().data.source))

    def without_source(self) -> "Choices":
        """For when SOURCE is shards, which know their own."""
        file, flags = (
            {key: value for key, value in given.items() if key != "data.source"} for given in (self.file, self.flags)
        )
        return Choices(self.preset, file, flags)

    def settings(self, dataset: str, fixed: Mapping[str, Any] | None = None) -> Settings:
        """`fixed` holds what existing shards have settled. It overrides a file, and flags may not contradict it."""
        fixed = fixed or {}
        settings = build({**_preset(self.preset, dataset), **self.file, **fixed, **self.flags})
        for key, value in flatten(settings).items():
            if key in fixed and value != fixed[key]:
                raise BadInput(
                    f"The shards were made with {key}={fixed[key]}, not {value}. Partition again to change it."
                )
        return settings


def flatten(settings: Settings) -> Flat:
    return _flatten(settings.model_dump())


def build(flat: Mapping[str, Any]) -> Settings:
    known = flatten(Settings())
    nested: Flat = {}
    for key, value in flat.items():
        if key not in known:
            # A bare or misplaced name is likelier than a slip of spelling.
            same_name = [other for other in known if other.endswith(f".{key.rpartition('.')[2]}")]
            hint = f'Did you mean "{same_name[0]}"?' if len(same_name) == 1 else suggest(key, same_name or known)
            raise BadInput(f'There is no setting "{key}". {hint}')
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        raise BadInput(_explain(error, flat)) from None


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    return build({**flatten(settings), **changes})


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump({"version": FILE_VERSION, **settings.model_dump()}, sort_keys=False, allow_unicode=True)


def read_file(path: Path) -> Flat:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise BadInput(f"{path} is over a megabyte, which no settings file is. Check the path.")
    return _parse_file(content, str(path))


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        # YAML lets the second of two equal keys win, which would drop a whole section without a word.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" appears twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_file(content: bytes, name: str) -> Flat:
    try:
        nested = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{name}, line {line}: {error.problem}. Correct the YAML.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise BadInput(f"{name} is not YAML text. Save it as UTF-8.") from None
    if not isinstance(nested, dict | None):
        raise BadInput(f'{name} should hold keys and values, such as "train: {{epochs: 100}}".')
    flat = _flatten(nested or {})
    if (version := flat.pop("version", FILE_VERSION)) != FILE_VERSION:
        raise BadInput(f"{name} has version {version}, and this release reads {FILE_VERSION}. Upgrade bronx-gnn.")
    return flat


def _flatten(nested: Mapping[Any, Any]) -> Flat:
    flat = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{name}": inner for name, inner in value.items()})
        elif value is not None or key not in Settings.model_fields:  # A section may be left empty.
            flat[str(key)] = value
    return flat


def _parse_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f'--set takes key=value, such as train.epochs=100, not "{text}".')
    return key.strip(), value.strip()


def _preset(name: str, dataset: str) -> Flat:
    flat: Flat = {}
    for file in (resources.files("bronx_gnn.config") / "presets").iterdir():
        if name != "none" and file.name == f"{dataset.lower()}.yaml":
            flat = _parse_file(file.read_bytes(), file.name)
    return flat | _WITHOUT_OUR_ADDITIONS if name == "paper" else flat


def _explain(error: ValidationError, flat: Mapping[str, Any]) -> str:
    problems = error.errors()
    place = problems[0]["loc"][:2]
    reasons = [
        problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0]
        for problem in problems
        if problem["loc"][:2] == place
    ]
    key = ".".join(map(str, place))
    if key not in flat:
        return f"{reasons[0]}. Change one of them."
    shown = flat[key] if isinstance(flat[key], str | int | float) else f"({type(flat[key]).__name__})"
    return f"{key}={shown} is not allowed: it {', or '.join(reasons)}."
