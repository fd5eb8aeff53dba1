"""The entry point, and its exit codes."""

import sys

from bronx_gnn import console
from bronx_gnn.cli.commands import app
from bronx_gnn.errors import BadInput, JobFailed


def main() -> None:
    try:
        app(prog_name="bronx")
    except (BadInput, JobFailed) as error:
        console.say(f"Error: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
