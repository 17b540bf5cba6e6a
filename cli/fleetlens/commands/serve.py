"""`fleetlens serve`: run Fleetlens until it is stopped."""

import signal
import threading
from typing import TYPE_CHECKING, Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import options
from fleetlens_core.roles import Role

if TYPE_CHECKING:
    from fleetlens_core.settings import Settings


def serve(
    config: options.Config = None,
    data_dir: options.DataDir = None,
    role: Annotated[
        list[Role] | None, typer.Option(help="Run only this role. May be repeated.", show_default="all")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: options.Port = None,
    otlp_grpc_port: options.GrpcPort = None,
    otlp_http_port: options.HttpPort = None,
    allow_anonymous: Annotated[
        bool,
        typer.Option("--allow-anonymous", help="Allow a --host other than loopback without access tokens."),
    ] = False,
) -> None:
    """Receive traces, analyse them, and serve the API and the web pages."""
    flags = {
        "data_dir": data_dir,
        "roles": role or None,
        "host": host,
        "port": port,
        "otlp_grpc_port": otlp_grpc_port,
        "otlp_http_port": otlp_http_port,
        "access": {"allow_anonymous": True} if allow_anonymous else None,
    }
    settings = options.settings(config, flags)
    stopping = stop_on_signal()
    from fleetlens.runtime.server import Server

    with Server(settings, config) as server:
        print_addresses(server.settings)
        stopping.wait()
        terminal.err.print("Stopping.")


def stop_on_signal() -> threading.Event:
    """Return an event that the first Ctrl-C or SIGTERM sets. A second signal ends the process at once.

    Call this before importing the server, so that a signal during the slow imports also stops it cleanly.
    """
    import polars  # noqa: F401 - importing it later would replace the handler for Ctrl-C with its own

    stopping = threading.Event()

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stopping.set()

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    return stopping


def print_addresses(settings: "Settings") -> None:
    from fleetlens_analytics.alerts.links import address

    label = "Pages and API" if Role.API in settings.roles else "Health"
    lines = [
        f"Fleetlens is running: {', '.join(settings.roles)}",
        f"  {label:<14} {address(settings, settings.port)}",
        f"  {'Store':<14} {settings.clickhouse.url or f'embedded, in {settings.data_dir}'}",
    ]
    if Role.COLLECTOR in settings.roles:
        http = address(settings, settings.otlp_http_port, otlp=True)
        lines += [
            f"  {'OTLP/gRPC':<14} {address(settings, settings.otlp_grpc_port, otlp=True)}",
            f"  {'OTLP/HTTP':<14} {http}",
            "Point an agent at it:",
            f"  export OTEL_EXPORTER_OTLP_ENDPOINT={http}",
            "  export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
        ]
        if settings.access.tokens:
            lines.append('  export OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer%20<an ingest token>"')
    terminal.out.print("\n".join(lines) + "\n", soft_wrap=True)
