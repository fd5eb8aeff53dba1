"""The entry point, and its exit codes."""

import sys

from bronx_gnn import console, machine
from bronx_gnn.cli.commands import app
from bronx_gnn.distributed.ranks import leads
from bronx_gnn.errors import BadInput, Interrupted, JobFailed, exit_code


def main() -> None:
    try:
        app(prog_name="bronx")
    except Interrupted as stop:
        if str(stop) and leads():
            console.say(str(stop))
        sys.exit(exit_code(stop))
    except (BadInput, JobFailed) as error:
        console.say(f"Error: {error}")
        sys.exit(exit_code(error))


def as_a_process() -> None:
    """Run `main`, and then end the process at once."""
    try:
        main()
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        machine.exit_at_once(stop.code)
