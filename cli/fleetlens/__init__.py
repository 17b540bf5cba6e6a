"""The `fleetlens` command. It is the only package that puts the collector, analytics and the API together.

Start at `main.py`, which registers the subcommands.

- `commands/` has the options and the output of each subcommand.
- `runtime/` runs the pipeline on the wall clock, for `serve` and `demo`.
- `replay/` runs the same pipeline over files on a simulated clock, for `analyze` and `compare`.
- `demo/` simulates a fleet of agents.
- `terminal.py` is how all of them print.

This package is internal. The supported interfaces are the command, the settings, the routes and the views.
"""
