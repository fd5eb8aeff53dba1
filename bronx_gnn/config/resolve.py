"""Reading presets, files and flags, and checking them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import yaml

from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.layout import is_server, password_apart
from bronx_gnn.config.named_files import named_files
from bronx_gnn.config.schema import Settings
from bronx_gnn.config.yaml_file import read_yaml
from bronx_gnn.errors import BadInput
from bronx_gnn.migrations.settings import upgrade_settings
from bronx_gnn.storage.location import Location, locate

FILE_VERSION = 9
TABLES = "tables"
"""The SOURCE of a graph that the `tables.*` settings describe."""
PATHS = ("data.source", "tables.edges", "tables.nodes", "tables.examples", "tables.feature_file", "tables.database")
"""The settings that say where the graph is."""
OPEN_AFTER_TRAINING = (
    *("eval.coverage", "eval.conformal", "eval.samples", "eval.threshold", "eval.drift", "eval.tolerance"),
    "diffusion.backend",
)
_OF_A_GRAPH = ("data.source", "data.unknown_nodes", "tables.")
WITHOUT_OUR_ADDITIONS = {
    "model.blocks": 0,
    "model.components": 0,
    "model.evidence": False,
    "model.trees": False,
    "model.likeness": False,
    "diffusion.source": 0,
    "diffusion.symmetric": False,
    "model.node_dropout": 0,
    "train.consistency": 0,
    "train.agreement": 0,
}


@dataclass(frozen=True)
class SettingsSources:
    """What the user asked for. Later wins: defaults, preset, file, flags."""

    preset: str | None = None
    """Unless one is named it is `tuned`, or for a resumed run whatever that had."""
    file: Flat = field(default_factory=dict)
    flags: Flat = field(default_factory=dict)
    password: str | None = field(default=None, repr=False)
    """That of `tables.database`. It is in no setting, so nothing that prints or stores those can show it."""

    @classmethod
    def parse(
        cls, preset: str | None, file: str | None, assignments: Sequence[str], named: Mapping[str, Any]
    ) -> "SettingsSources":
        """`named` holds the settings that have flags of their own, with None for those not given."""
        flags = {key: value for key, value in named.items() if value is not None}
        flags.update(map(_parse_assignment, assignments))
        return cls.checked(preset, read_file(locate(file)) if file else {}, flags)

    @classmethod
    def checked(cls, preset: str | None, file: Flat, flags: Flat) -> "SettingsSources":
        if preset not in (None, "tuned", "paper", "none"):
            raise BadInput(f'There is no preset "{preset}". Choose from: tuned, paper, none.')
        password = None
        for given in (file, flags):
            if given.get("tables.database"):
                given["tables.database"], password = password_apart(str(given["tables.database"]))
            if any(given.get(f"tables.{role}") for role in ("edges", "nodes", "database")):
                if given.get("data.source", TABLES) != TABLES:
                    raise BadInput(f"Give either the SOURCE {given['data.source']} or tables, and not both.")
                given["data.source"] = TABLES
        choices = cls(preset, file, flags, password)
        kind = str(choices.given.get("model.kind", ""))
        dotted.build(BASELINES.get(kind, {}) | choices.preset_for(choices.source, kind) | choices.given)
        return choices

    @property
    def given(self) -> Flat:
        return self.file | self.flags

    @property
    def source(self) -> str:
        return str(self.given.get("data.source", Settings().data.source))

    def check_names_source(self) -> None:
        if "data.source" not in self.given:
            raise BadInput("Give a SOURCE, a --database, or tables with --edges and --nodes.")

    def of_the_graph(self) -> "SettingsSources":
        """Keep the settings that say where a graph is and how it is read."""
        flags = {key: value for key, value in self.flags.items() if key.startswith(_OF_A_GRAPH)}
        return SettingsSources(flags=flags, password=self.password)

    def without_source(self) -> "SettingsSources":
        """The same without the graph's paths, for shards, which know their own."""
        file, flags = (
            {key: value for key, value in given.items() if key not in PATHS} for given in (self.file, self.flags)
        )
        return SettingsSources(self.preset, file, flags, self.password)

    @property
    def names_model(self) -> bool:
        """Whether the user has typed `model.kind`, as against a file having it."""
        return "model.kind" in self.flags

    def preset_for(self, dataset: str, kind: str, default: str = "tuned") -> Flat:
        name = "none" if self.given.get("tables.links") else self.preset or default  # Presets are for labels.
        return _preset("baselines" if kind in BASELINES and name != "none" else name, dataset)


def table_files(given: Flat) -> list[Location]:
    """List the files and folders of tables that these settings name."""
    files = [file for key in PATHS[1:-1] for _, file in named_files(given.get(key))]
    database = given.get("tables.database")
    return [locate(file) for file in (*files, *([database] if database and not is_server(database) else []))]


def eval_changes(changes: Flat) -> Flat:
    """Refuse what cannot change once a run is trained."""
    stray = [key for key in changes if key not in OPEN_AFTER_TRAINING]
    if stray:
        raise BadInput(f"{stray[0]} is settled in training. What can change: {', '.join(OPEN_AFTER_TRAINING)}.")
    dotted.build(changes)
    return changes


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump({"version": FILE_VERSION, **settings.model_dump()}, sort_keys=False, allow_unicode=True)


def as_text(flat: Flat) -> str:
    """A file that `read_file` reads as these settings."""
    return yaml.safe_dump({"version": FILE_VERSION, **flat}, sort_keys=False, allow_unicode=True)


def read_file(path: Location) -> Flat:
    return _flat_settings(read_yaml(path), str(path))


def _flat_settings(nested: Any, name: str) -> Flat:
    """A file with no version was written by hand, and gets today's defaults."""
    if not isinstance(nested, dict | None):
        raise BadInput(f'{name} should hold keys and values, such as "train: {{epochs: 100}}".')
    flat = dotted.flatten_sections(nested or {})
    version = flat.pop("version", FILE_VERSION)
    if version not in range(1, FILE_VERSION + 1):
        raise BadInput(f"{name} has version {version}, and this release reads up to {FILE_VERSION}. Upgrade bronx-gnn.")
    return upgrade_settings(flat, version)


def _parse_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f'--set takes key=value, such as train.epochs=100, not "{text}".')
    return key.strip(), value.strip()


def _preset(name: str, dataset: str) -> Flat:
    """Read a preset. Where `paper` has no file of its own for the data set, it starts from that of `tuned`."""
    flat: Flat = {}
    for folder in {"none": (), "paper": ("tuned", "paper")}.get(name, (name,)):
        for file in (resources.files("bronx_gnn.config") / "presets" / folder).iterdir():
            if file.name == f"{dataset.lower()}.yaml":
                flat = _flat_settings(yaml.safe_load(file.read_bytes()), file.name)
    return flat | WITHOUT_OUR_ADDITIONS if name == "paper" else flat
