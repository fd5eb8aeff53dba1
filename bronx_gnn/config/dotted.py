"""Settings as a flat mapping with dotted keys, such as `{"train.epochs": 5}`, and the way back to `Settings`."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput, suggest

Flat = dict[str, Any]


def flatten(settings: Settings) -> Flat:
    return flatten_sections(settings.model_dump())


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


def flatten_sections(nested: Mapping[Any, Any]) -> Flat:
    flat = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{name}": inner for name, inner in value.items()})
        elif value is not None or key not in Settings.model_fields:  # A section may be left empty.
            flat[str(key)] = value
    return flat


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
