"""The entry point of the `fleetlens` command. It registers the subcommands and reports errors."""

import gc
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import alerts, incidents, runs
from fleetlens.commands.analyze import analyze
from fleetlens.commands.backup import backup, restore
from fleetlens.commands.compare import compare
from fleetlens.commands.demo import demo
from fleetlens.commands.migrate import migrate
from fleetlens.commands.send import send
from fleetlens.commands.serve import serve
from fleetlens_core.errors import FleetlensError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(demo)
app.command()(analyze)
app.command()(compare)
app.command()(send)
app.command()(migrate)
app.command()(backup)
app.command()(restore)
app.add_typer(incidents.app, name="incidents")
app.add_typer(runs.app, name="runs")
app.add_typer(alerts.app, name="alerts")


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.out.print(f"fleetlens {version('fleetlens')}")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find problems in a fleet of AI agents from its OpenTelemetry traces."""
    terminal.start_logging()


def main() -> None:
    # The statistics use only vector products, so extra BLAS threads would only waste CPU time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Without this, every Prometheus counter gets a second series with its creation time.
    os.environ.setdefault("PROMETHEUS_DISABLE_CREATED_SERIES", "true")
    # Collect garbage less often than the default of every 700 objects. Rows are created by the thousand, and
    # they form no reference cycles.
    gc.set_threshold(50_000)
    try:
        app(prog_name="fleetlens")
    except FleetlensError as error:
        lines = [terminal.printable(line) for line in f"error: {error}".split("\n")]
        terminal.err.print("\n".join(lines), style="red", soft_wrap=True)
        sys.exit(2)
    finally:
        # At exit, Python would search every remaining object for cycles, which takes tenths of a second.
        gc.freeze()
