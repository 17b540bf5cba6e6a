"""`fleetlens serve`."""

from typing import Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import options
from fleetlens_core.roles import Role


def serve(
    config: options.Config = None,
    data_dir: options.DataDir = None,
    role: Annotated[
        list[Role] | None, typer.Option(help="Repeat it for several.", show_default="all")
    ] = None,
    host: Annotated[str | None, typer.Option(help="The address to bind.", show_default="127.0.0.1")] = None,
    port: options.Port = None,
    otlp_grpc_port: options.GrpcPort = None,
    otlp_http_port: options.HttpPort = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Bind another address than loopback without tokens.")
    ] = False,
) -> None:
    """Receive traces, analyse them, and serve the API and the pages."""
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
    from fleetlens.runtime.foreground import announce, stop_signal

    stopping = stop_signal()
    from fleetlens.runtime.server import Server

    with Server(settings, config) as server:
        announce(server.settings)
        stopping.wait()
        terminal.err.print("Stopping.")
