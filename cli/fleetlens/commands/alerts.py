"""`fleetlens alerts test`: send a sample alert to each destination."""

from typing import Annotated

import typer

from fleetlens.commands import options
from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError

app = typer.Typer(help="Check the alert destinations.", no_args_is_help=True)

_Names = Annotated[
    list[str] | None,
    typer.Option("--destination", help="Test only this destination. May be repeated.", show_default="all"),
]


@app.command("test")
def send_samples(config: options.Config = None, destination: _Names = None) -> None:
    """Send a sample alert to each destination, ignoring routing rules. Exits with 2 if any fails."""
    from fleetlens_analytics.alerts.destinations import open_destination
    from fleetlens_analytics.alerts.links import base_url
    from fleetlens_analytics.alerts.sample import send_sample

    settings = options.settings(config)
    known = settings.alerts.named_destinations()
    if not known:
        raise FleetlensError(
            "No alerts.destinations are set. Pass a settings file with --config. See docs/guides/alerts.md."
        )
    if unknown := [name for name in destination or () if name not in known]:
        raise FleetlensError(f"No destination is named {unknown[0]!r}. The names are: {', '.join(known)}.")
    chosen = {name: open_destination(name, known[name]) for name in destination or known}
    failed = []
    for name, each in chosen.items():
        reply = send_sample(each, base_url(settings), WallClock())
        typer.echo(f"{name}: {reply.error or f'delivered (HTTP {reply.status_code})'}")
        if reply.error:
            failed.append(name)
    if failed:
        raise FleetlensError(f"The sample alert did not reach {', '.join(failed)}.")
