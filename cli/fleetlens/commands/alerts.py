"""`fleetlens alerts`: check the destinations."""

import typer

app = typer.Typer(help="Check the alert destinations.", no_args_is_help=True)
