"""Lets an agent stop its own run when Fleetlens says so. Only `Guard` and `RunStopped` are public.

`_guard.py` has the check. `_current.py` finds the caller's run, `_watcher.py` asks about the open runs in the
background, and `_client.py` makes the request.
"""

from fleetlens_guard._guard import Guard, RunStopped

__all__ = ["Guard", "RunStopped"]
