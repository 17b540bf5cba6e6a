"""`fleetlens send`: post trace files to a running server."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import options
from fleetlens_core.errors import FleetlensError

if TYPE_CHECKING:
    from fleetlens.commands.send_client import OtlpClient
    from fleetlens.replay.outgoing import Outgoing


def send(
    paths: Annotated[
        list[Path], typer.Argument(help="Trace files, folders of them, or - for standard input.")
    ],
    url: Annotated[
        str | None,
        typer.Option(
            help="The server's OTLP/HTTP port. The token is read from FLEETLENS_TOKEN.",
            show_default="the configured host, and port 4318",
        ),
    ] = None,
    client_cert: Annotated[
        Path | None,
        typer.Option(help="A PEM file with a certificate and its key, if the server asks for one."),
    ] = None,
    config: options.Config = None,
) -> None:
    """Send trace files to a running server, to see them in its pages."""
    settings = options.settings(config)
    from contextlib import closing
    from tempfile import TemporaryFile

    from rich.progress import Progress

    from fleetlens.commands.send_client import OtlpClient
    from fleetlens.replay.outgoing import Outgoing
    from fleetlens.replay.reading import read_into
    from fleetlens.replay.timeline import Timeline
    from fleetlens_analytics.alerts.links import address, base_url

    server = url or address(settings, settings.otlp_http_port, otlp=True)
    with (
        closing(OtlpClient(server, client_cert)) as client,
        TemporaryFile() as scratch_file,
        Progress(console=terminal.err, transient=True, disable=not terminal.err.is_terminal) as bar,
    ):
        # Everything is read first. A broken file then sends nothing, and each trace's spans arrive together.
        timeline = Timeline(scratch_file, time.time_ns())
        read_into(timeline, paths, settings.limits, bar)
        sending = bar.add_task("Sending", total=timeline.items)
        outgoing = Outgoing(settings.limits.request_bytes)
        try:
            for batch in timeline.batches():
                for request in outgoing.requests(batch):
                    client.post(request)
                    bar.advance(sending, request.items)
        except FleetlensError as error:
            if not client.accepted.total():
                raise
            progress = f"{client.accepted.total():,} of {timeline.items:,} spans and log records"
            raise FleetlensError(
                f"{error}\nIt had accepted {progress}. It is safe to send them again."
            ) from None

    pages = "the server's Runs page" if url and not settings.public_url else f"{base_url(settings)}/runs"
    _report(client, outgoing, pages)


def _report(client: "OtlpClient", outgoing: "Outgoing", pages: str) -> None:
    from fleetlens_collector.record import Signal
    from fleetlens_core.clock import to_datetime

    spans, records = client.accepted[Signal.TRACES], client.accepted[Signal.LOGS]
    terminal.print_line(f"Accepted by {client.url}: spans {spans:,}, log records {records:,}.")
    if outgoing.period:
        first, last = (f"{to_datetime(each):%Y-%m-%d %H:%M}" for each in outgoing.period)
        terminal.print_line(f"The spans are dated from {first} to {last} UTC.")
    if spans or records:
        terminal.print_line(f"Open {pages}, with no period chosen. The runs appear within a minute or two.")
    for message in client.messages:
        terminal.warn(f"The server said: {message}")
    if client.refused:
        raise FleetlensError(f"Spans or log records that the server refused: {client.refused:,}.")
