"""Runs the pipeline over files on a simulated clock: `fleetlens analyze` and `fleetlens compare`."""
