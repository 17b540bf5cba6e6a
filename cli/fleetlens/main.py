"""The `fleetlens` command."""

import gc
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import alerts
from fleetlens.commands.analyze import analyze
from fleetlens.commands.backup import backup, restore
from fleetlens.commands.compare import compare
from fleetlens.commands.demo import demo
from fleetlens.commands.migrate import migrate
from fleetlens.commands.serve import serve
from fleetlens_core.errors import FleetlensError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(demo)
app.command()(analyze)
app.command()(compare)
app.command()(migrate)
app.command()(backup)
app.command()(restore)
app.add_typer(alerts.app, name="alerts")


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.out.print(f"fleetlens {version('fleetlens')}")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Watch a fleet of AI agents through its OpenTelemetry traces."""
    terminal.start_logging()


def main() -> None:
    # The statistics use only vector products, where further BLAS threads do nothing but spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Otherwise each counter is served with a second series, of its creation time.
    os.environ.setdefault("PROMETHEUS_DISABLE_CREATED_SERIES", "true")
    # Rows are made by the thousand and form no cycles, so the default of 700 only wastes time.
    gc.set_threshold(50_000)
    try:
        app(prog_name="fleetlens")
    except FleetlensError as error:
        lines = [terminal.printable(line) for line in f"error: {error}".split("\n")]
        terminal.err.print("\n".join(lines), style="red", soft_wrap=True)
        sys.exit(2)
