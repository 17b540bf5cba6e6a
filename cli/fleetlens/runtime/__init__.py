"""Runs the pipeline on the wall clock, for `fleetlens serve` and `fleetlens demo`.

Start at `server.py`, which starts and stops the roles. `runner.py` gives each job a thread and detects
stalled jobs. `analytics.py` builds the analytics role's jobs, and `handover.py` starts and stops them as work
moves between replicas. The server also uses `data_dir.py`, `api_port.py` and `reloader.py`.
"""
