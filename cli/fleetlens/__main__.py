"""Lets `python -m fleetlens` run the command."""

from fleetlens.main import main

main()
