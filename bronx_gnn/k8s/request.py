"""What the user asks of Kubernetes, checked before anything is created."""

import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from bronx_gnn.config import resolve
from bronx_gnn.config.layout import password_apart
from bronx_gnn.config.named_files import named_files
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.tracking.options import without_password

_WITH_WORKERS = ("run", "partition", "train", "eval", "predict")
_WITH_A_DEVICE = ("run", "train", "eval", "predict", "tune", "reproduce")
_TRAINING = ("train", "run")
_RESUMABLE = (*_TRAINING, "partition")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_QUANTITY = r"(\d+\.?\d*|\.\d+)(m|[kMGTPE]|[KMGTPE]i)?"
_LONGEST_HOSTNAME = 63
_OWN_MACHINE = r"(.*\.)?localhost|127\.[\d.]+|0\.0\.0\.0|::1?"
_SCHEDULE = r"@\w+|(\S+ +){4}\S+"
_STAMP_OF_A_SCHEDULED_JOB = "-0123456789"
_READ = (
    "source",
    "examples",
    "shards",
    "run",
    "init_from",
    "like",
    "assignment",
    "only",
    "labels",
    "database",
    "nodes",
    "edges",
    "feature_file",
)
"""The parameters of commands that may name a file."""
_WRITTEN = ("--out", "--edges-out")
_NAMES_OF_GRAPHS = r"generated|tables|cora|citeseer|pubmed|coauthor-cs|amazon-photo|ogbn-\w+"
VOLUME = "/data"
CONFIG = "/etc/bronx/config.yaml"
JOB_NAME = "\0"
"""In an argument, it stands for the name of the Job that a schedule has started. No argument can hold it otherwise."""


@dataclass(frozen=True)
class JobRequest:
    name: str
    image: str
    command: Sequence[str]
    """What follows `bronx`."""
    namespace: str | None = None
    machines: int = 1
    gpus: int = 0
    """For each machine, as are `workers`, `cpu` and `memory`."""
    workers: int | None = None
    cpu: str | None = None
    memory: str | None = None
    volume_claim: str | None = None
    secrets: Sequence[str] = ()
    service_account: str | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: Sequence[dict[str, str]] = ()
    tracking_uri: str | None = None
    restarts: int = 10
    patch: Any = None
    schedule: str | None = None
    config: str | None = None
    """The text of the command's `--config`, where that is a file on this machine."""

    def check(self, commands: Sequence[str]) -> None:
        """Refuse what Kubernetes or the pod would. `commands` are those that `bronx` has."""
        check_name(self.name, self.machines, is_scheduled=self.schedule is not None)
        if self.schedule is not None and not re.fullmatch(_SCHEDULE, self.schedule):
            raise BadInput(f'--schedule takes five fields as cron does, such as "0 3 * * 1", not "{self.schedule}".')
        if self.namespace is not None:
            _check("--namespace", self.namespace, _LABEL, 63)
        named = [("--volume-claim", self.volume_claim), ("--service-account", self.service_account)]
        for option, value in (*named, *(("--secret", secret) for secret in self.secrets)):
            if value is not None:
                _check(option, value, rf"{_LABEL}(\.{_LABEL})*", 253)
        for option, value in (("--cpu", self.cpu), ("--memory", self.memory)):
            if value is not None and not re.fullmatch(_QUANTITY, value):
                raise BadInput(f'{option} takes a Kubernetes quantity, such as 4, 500m or 16Gi, not "{value}".')
        if not re.fullmatch(r"\S+", self.image):
            raise BadInput(f'--image takes a name such as registry.example/bronx:1, not "{self.image}".')
        if self.tracking_uri and self.tracking_uri != without_password(self.tracking_uri):
            raise BadInput("--tracking-uri would show its password in the Job. Put MLFLOW_TRACKING_URI in a --secret.")
        if self.patch is None and re.fullmatch(_OWN_MACHINE, urlsplit(self.tracking_uri or "").hostname or ""):
            raise BadInput(
                f"In a pod, --tracking-uri {self.tracking_uri} is that pod itself. Give the address at which pods "
                "reach the server, such as http://mlflow:5000."
            )
        if not isinstance(self.patch, dict | None):
            raise BadInput('--patch should hold part of a Job, such as "spec: {ttlSecondsAfterFinished: 600}".')
        self._check_command(commands)

    def _check_command(self, commands: Sequence[str]) -> None:
        if not self.command:
            raise BadInput('Give the command after "--", as in: -- train SHARDS --out RUN')
        verb = self.command[0]
        if verb not in commands:
            raise BadInput(f'There is no command "{verb}" to run in a Job. {suggest(verb, commands)}')
        if self.machines > 1 and verb not in _WITH_WORKERS:
            raise BadInput(f"`{verb}` runs on one machine. Leave out --machines.")
        if verb in _RESUMABLE and self._value_of("--out") is None:
            raise BadInput(f"`{verb}` needs --out, on the volume or in S3, so that a pod which restarts can resume.")
        if verb in _TRAINING and "--overwrite" in self.command:
            raise BadInput("With --overwrite, every restart would lose the run. Choose another --out.")
        if self.gpus and self.workers_on_a_machine > self.gpus:
            raise BadInput(f"{self.workers_on_a_machine} workers need a GPU each. Raise --gpus.")

    def with_files(self, parameters: Mapping[str, Any]) -> "JobRequest":
        """Take any local settings file along. `parameters` are the command's, as it parses them.

        Wrong settings are refused, and so is data that lies on this machine and not where a pod could find it.
        """
        file = parameters.get("config") or ""
        is_local = bool(file) and not file.startswith("s3://") and Path(file).expanduser().is_file()
        if file and not (is_local or file.startswith("s3://") or self.volume_claim or self.patch):
            raise BadInput(f"{file} does not exist. Check the path.")
        overrides = parameters.get("overrides") or ()
        choices = SettingsSources.parse(parameters.get("preset"), file if is_local else None, overrides, {})
        if choices.password is not None or password_apart(parameters.get("database") or "")[1] is not None:
            raise BadInput("The database's URL would show its password in the Job. Put PGPASSWORD in a --secret.")
        given = [parameters.get(name) for name in _READ]
        if not any(parameters.get(name) for name in ("source", "shards", "nodes", "database")):
            given += [choices.given.get(key) for key in resolve.PATHS]
        for path in (path for value in given for _, path in named_files(value or None)):
            self._check_reachable(path)
        return replace(self, config=resolve.as_text(choices.file)) if is_local else self

    def _check_reachable(self, path: str) -> None:
        """Refuse a file that only this machine has. One that is not here either may be in the image."""
        in_pod = PurePosixPath(VOLUME, path)
        on_volume = self.volume_claim is not None and in_pod.is_relative_to(VOLUME) and ".." not in in_pod.parts
        is_name = re.fullmatch(_NAMES_OF_GRAPHS, path, re.IGNORECASE)
        if os.path.exists(path) and not (on_volume or is_name or self.patch):  # noqa: PTH110 (never raises)
            raise BadInput(
                f"{path} is on this machine, where no pod can read it. Copy it to S3, or to a volume that "
                f"--volume-claim mounts at {VOLUME}."
            )

    @property
    def workers_on_a_machine(self) -> int:
        given = self._value_of("--workers") or ""
        return int(given) if given.isdecimal() and int(given) else self.workers or max(1, self.gpus)

    def arguments(self) -> list[str]:
        """The command, with what a Job needs put in front of the user's own options, which therefore win."""
        (verb, *rest) = self.command
        if self.config is not None:
            rest = _with_value(rest, "--config", lambda _: CONFIG)
        for option in _WRITTEN if self.schedule else ():
            rest = _with_value(rest, option, _of_its_own)
        added = []
        if verb in _RESUMABLE and "--resume" not in rest:
            added.append("--resume")
        if verb in _WITH_WORKERS and self._value_of("--workers") is None:
            added += ["--workers", str(self.workers_on_a_machine)]
        if verb in _WITH_A_DEVICE and self.gpus and self._value_of("--device") is None:
            added += ["--device", "cuda"]
        return [verb, *added, *rest]

    def warnings(self) -> list[str]:
        found = []
        out = self._value_of("--out")
        if self.command[0] in _TRAINING and self.tracking_uri is None and "--no-tracking" not in self.command:
            found.append(
                "there is no --tracking-uri. Unless a --secret sets MLFLOW_TRACKING_URI, no MLflow server will see "
                "this run until you send it with `bronx sync`."
            )
        if out and not out.startswith("s3://") and self.volume_claim is None and self.patch is None:
            found.append(f"{out} will vanish with its pod. Give --volume-claim, or an s3:// URI.")
        return found

    def _value_of(self, option: str) -> str | None:
        words = [part for word in self.command for part in (word.split("=", 1) if word.startswith("--") else [word])]
        return next((words[place + 1] for place in reversed(range(len(words) - 1)) if words[place] == option), None)


def _with_value(words: Sequence[str], option: str, change: Callable[[str], str]) -> list[str]:
    changed = []
    for before, word in itertools.pairwise(["", *words]):
        if before == option:
            word = change(word)
        elif word.startswith(f"{option}="):
            word = f"{option}={change(word.partition('=')[2])}"
        changed.append(word)
    return changed


def _of_its_own(out: str) -> str:
    """Give each Job of a schedule its own output: a folder inside `out`, or for a file, one beside it."""
    file = re.search(r"(?i)[^/]+\.(parquet|csv|csv\.gz|ya?ml)$", out)
    if file:
        return f"{out[: file.start()]}{JOB_NAME}/{file[0]}"
    return f"{out.rstrip('/')}/{JOB_NAME}" + "/" * out.endswith("/")


def check_name(name: str, machines: int = 1, *, is_scheduled: bool = False) -> None:
    """Check that a name suits a Service, which starts with a letter, and with an index added, each pod's host."""
    added = f"{_STAMP_OF_A_SCHEDULED_JOB * is_scheduled}-{machines - 1}"
    _check("The job's name", name, rf"(?=[a-z]){_LABEL}", _LONGEST_HOSTNAME - len(added))


def parse_selectors(texts: Sequence[str]) -> dict[str, str]:
    stray = [text for text in texts if not re.fullmatch(r"[\w./-]+=[\w.-]*", text)]
    if stray:
        raise BadInput(f'--node-selector takes label=value, not "{stray[0]}".')
    return dict(text.split("=") for text in texts)


def parse_toleration(text: str) -> dict[str, str]:
    """Parse a toleration that is written as `kubectl taint` writes a taint."""
    found = re.fullmatch(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", text)
    if not found:
        raise BadInput(f'--toleration takes key[=value][:effect], such as gpu=true:NoSchedule, not "{text}".')
    key, value, effect = found.groups()
    match = {"operator": "Exists"} if value is None else {"operator": "Equal", "value": value}
    return {"key": key, **match, **({"effect": effect} if effect else {})}


def _check(what: str, value: str, pattern: str, longest: int) -> None:
    if len(value) > longest or not re.fullmatch(pattern, value):
        start = "a letter" if pattern.startswith("(?=") else "a letter or digit"
        raise BadInput(
            f'{what} cannot be "{value}". Use up to {longest} lower-case letters, digits and hyphens, starting with '
            f"{start} and not ending with a hyphen."
        )
