"""`fleetlens analyze`."""

from pathlib import Path
from typing import Annotated

import typer

from fleetlens.commands import options


def analyze(
    paths: Annotated[
        list[Path], typer.Argument(help="OTLP files, folders of them, or - for standard input.")
    ],
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Run the pipeline over trace files and report what it finds."""
    settings = options.settings(config)
    from fleetlens.replay import report
    from fleetlens.replay.replay import replayed

    with replayed(paths, settings) as store:
        if json:
            report.print_json(store)
        else:
            report.print_text(store)
