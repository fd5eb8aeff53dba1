"""What users' programs may rely on, a line for each thing. `python -m tests.released.surface` adds what is new."""

import inspect
import json
import re
import tempfile
from pathlib import Path

import pandas as pd
import typer

import bronx_gnn
from bronx_gnn.cli.commands import app
from bronx_gnn.cli.options import Device, Preset
from bronx_gnn.cli.research import Subject
from bronx_gnn.config.schema import Settings
from bronx_gnn.model.kinds import KINDS
from bronx_gnn.partition import report
from bronx_gnn.partition.read.shards import Shards
from tests.released import stored

RECORD = Path(__file__).with_name("surface.txt")
PACKAGE = Path(bronx_gnn.__file__).parent


def recorded():
    return set(RECORD.read_text().splitlines())


def current(scratch):
    return {*python(), *commands(typer.main.get_command(app), "bronx"), *settings(), *outputs(scratch)}


def python():
    run = {f"Run.{name}": value for name, value in vars(bronx_gnn.Run).items() if not name.startswith("_")}
    named = {name: getattr(bronx_gnn, name) for name in bronx_gnn.__all__}
    for name, value in (named | run | {"Bronx.forward": bronx_gnn.Bronx.forward}).items():
        yield f"python {name}"
        if callable(value) and not (isinstance(value, type) and issubclass(value, Exception)):
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                where = place if each.kind is each.POSITIONAL_OR_KEYWORD else "keyword"
                yield f"python {name}({each.name}) {where}{' required' if each.default is each.empty else ''}"
    source = "".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    yield from (f"variable {name}" for name in re.findall(r'"(BRONX_[A-Z_]+)"', source))


def commands(command, name):
    yield f"command {name}"
    yield from (f"command {name} {flag}" for each in command.params for flag in each.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def settings():
    yield "setting seed"
    yield from (f"setting model.kind={kind}" for kind in KINDS)
    yield from (f"choice {kind.__name__} {value}" for kind in (Device, Preset, Subject) for value in kind)
    for section, schema in Settings.model_json_schema()["$defs"].items():
        for name, field in schema["properties"].items():
            yield (key := f"setting {section.lower()}.{name}")
            yield from (f"{key}={value}" for each in (field, *field.get("anyOf", ())) for value in each.get("enum", ()))


def outputs(scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for task in ("classification", "regression"):
            path = Path((run := stored.train(task, Path(folder, task))).path)
            curves = {name for name, *_ in json.loads((path / "history.json").read_text())["points"]}
            shards = Shards.open(path / "shards").manifest
            tables = {"predictions": run.predict(), "edges": run.edges()}
            tables |= {file.name: pd.read_csv(file) for file in path.glob("report/*.csv")}
            tables |= {f"shards/{name}": columns for name, columns in shards.columns.items()}
            yield from (f"metric {task} {name}" for name in {*run.metrics, *curves})
            yield from (f"column {task} {name} {column}" for name, table in tables.items() for column in table)
            yield from (f"inspect {key}" for key in report.summarise(shards))


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | current(None))))
