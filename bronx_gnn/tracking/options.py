"""Where runs are recorded, and under what names. This much needs no MLflow."""

import getpass
import os
import posixpath
import re
import time
from collections.abc import Sequence

from pydantic import BaseModel

from bronx_gnn.errors import BadInput

DEFAULT_URI = "sqlite:///mlflow.db"
DEFAULT_EXPERIMENT = "bronx"
RUN_URI = "runs:/"
MODEL_URI = "models:/"
KEY_TAG = "bronx.key"
"""A run is found again by it."""
_LONGEST_TAG = 5000


class TrackingOptions(BaseModel, frozen=True):
    enabled: bool = True
    experiment: str | None = None
    """None is the default one, or for an evaluation that of its run."""
    run_name: str | None = None
    tags: dict[str, str] = {}
    active_run: str | None = None
    """The caller's own MLflow run."""

    @classmethod
    def parse(
        cls, experiment: str | None, run_name: str | None, tags: Sequence[str], enabled: bool = True
    ) -> "TrackingOptions":
        if experiment is not None and not 0 < len(experiment.strip()) <= 256:
            raise BadInput("--experiment takes a name of 1 to 256 characters.")
        pairs = {}
        for tag in tags:
            key, equals, value = tag.partition("=")
            if not equals or not re.fullmatch(r"\w[\w\-. /]{0,249}", key):
                raise BadInput(f'--tag takes key=value, with a key of letters, digits and "_-./", not "{tag}".')
            if key == KEY_TAG or key != posixpath.normpath(key):  # MLflow may use a key as a file's name.
                raise BadInput(f'MLflow cannot take "{key}" as the key of a --tag. Choose another.')
            if len(value) > _LONGEST_TAG:
                raise BadInput(f"--tag {key} has {len(value):,} characters, and MLflow takes {_LONGEST_TAG:,}.")
            pairs[key] = value
        return cls(enabled=enabled, experiment=experiment, run_name=run_name, tags=pairs)


def is_in_mlflow(run: str) -> bool:
    return run.startswith((RUN_URI, MODEL_URI))


def now() -> int:
    """Give the time as MLflow counts it."""
    return int(time.time() * 1000)


def current_user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
