"""Options that several commands share."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fleetlens_core.settings import Settings

Config = Annotated[Path | None, typer.Option("--config", help="A YAML settings file.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
DataDir = Annotated[
    Path | None, typer.Option(help="The folder for the spool and the embedded database.", show_default=False)
]
Port = Annotated[
    int | None, typer.Option(help="The port for the API and the web pages.", show_default="8420")
]
GrpcPort = Annotated[int | None, typer.Option(help="The port for OTLP over gRPC.", show_default="4317")]
HttpPort = Annotated[int | None, typer.Option(help="The port for OTLP over HTTP.", show_default="4318")]
Limit = Annotated[int, typer.Option(min=1, max=1000, help="The most items to list.")]
Url = Annotated[
    str | None,
    typer.Option(
        help="The server to ask. The token is read from FLEETLENS_TOKEN.",
        show_default="the configured host and port",
    ),
]


def _time(purpose: str) -> Any:
    return typer.Option(parser=datetime.fromisoformat, metavar="TIME", help=purpose, show_default=False)


Since = Annotated[datetime | None, _time("Use only runs that started at or after this time (RFC 3339).")]
Until = Annotated[datetime | None, _time("Use only runs that started before this time.")]


def conditions(purpose: str) -> Any:
    return typer.Option(metavar="DIM=VALUE", help=f"{purpose} May be repeated.", show_default=False)


def settings(config: Path | None, flags: Mapping[str, Any] | None = None) -> "Settings":
    """Load the settings from the file, the environment variables and the command-line flags."""
    from fleetlens_core.settings.load import load_settings

    return load_settings(config, flags)
