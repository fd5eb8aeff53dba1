"""The running bronx-gnn as a wheel. No index has the package, so a logged model brings what installs it."""

import base64
import hashlib
import re
import zipfile
from importlib import metadata
from pathlib import Path

from bronx_gnn.version import __version__

WHEEL = f"wheels/bronx_gnn-{__version__}-py3-none-any.whl"
"""Relative to the model, from whose folder MLflow installs its requirements."""
_PACKAGE = Path(__file__).parents[1]
_INFO = f"bronx_gnn-{__version__}.dist-info"


def write_wheel(target: Path) -> None:
    """Pack the installed files again. A build would need the source tree, and a build backend from the network."""
    installed = metadata.distribution("bronx-gnn")
    sources = (file for file in sorted(_PACKAGE.rglob("*")) if file.suffix in (".py", ".yaml", ".typed"))
    contents = {file.relative_to(_PACKAGE.parent).as_posix(): file.read_bytes() for file in sources}
    description = re.sub(r"(?m)^Version: .*", f"Version: {__version__}", installed.read_text("METADATA") or "", count=1)
    contents[f"{_INFO}/METADATA"] = description.encode()
    contents[f"{_INFO}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: bronx-gnn\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    for file in installed.files or ():
        if file.name in ("entry_points.txt", "LICENSE"):
            contents[f"{_INFO}/{Path(*file.parts[1:]).as_posix()}"] = file.read_binary()
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in contents.items()]
    contents[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    target.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in contents.items():
            wheel.writestr(name, content)


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
