"""Options that several commands share."""

from collections.abc import Mapping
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


def settings(config: Path | None, flags: Mapping[str, Any] | None = None) -> "Settings":
    """Load the settings from the file, the environment variables and the command-line flags."""
    from fleetlens_core.settings.load import load_settings

    return load_settings(config, flags)
