"""`fleetlens analyze`: run the pipeline over trace files, without a server."""

from pathlib import Path
from typing import Annotated

import typer

from fleetlens.commands import options


def analyze(
    paths: Annotated[
        list[Path], typer.Argument(help="Trace files, folders of them, or - for standard input.")
    ],
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Analyse trace files and report the problems found. No server is needed."""
    settings = options.settings(config)
    from fleetlens.commands import analyze_power, analyze_report
    from fleetlens.replay.from_files import replay_files
    from fleetlens.terminal import out
    from fleetlens_analytics.judges.files import describe_usage, file_usage

    with replay_files(paths, settings) as store:
        if json:
            analyze_report.print_json(store, file_usage(store, settings))
        else:
            analyze_report.print_text(store, settings)
            analyze_power.print_power(store, settings)
            for line in describe_usage(store, settings):
                out.print(f"\n{line}", markup=False)
