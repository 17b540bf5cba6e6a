"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[Path | None, typer.Option("--config", help="A YAML settings file.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
DataDir = Annotated[
    Path | None, typer.Option(help="Holds the spool and the embedded store.", show_default=False)
]
Port = Annotated[int | None, typer.Option(help="The API and the pages.", show_default="8420")]
GrpcPort = Annotated[int | None, typer.Option(help="OTLP/gRPC.", show_default="4317")]
HttpPort = Annotated[int | None, typer.Option(help="OTLP/HTTP.", show_default="4318")]
