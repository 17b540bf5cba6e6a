"""Runs the pipeline over trace files on a simulated clock, for `fleetlens analyze` and `fleetlens compare`.

Start at `from_files.py`. It reads the files with `files/`, sorts their spans by time with `timeline.py`, and
passes them to `simulation.py`, which runs the jobs.
"""
