"""Applies a caller's limits to every statement, so that no query, service or route has to.

Read `model/owners.py` first. Then `store.py` replaces each table in a statement with the part of it that the
caller may see. `rules.py` defines that part for most tables, and `traces.py` for those that are read by trace
id. A table that is in neither has no rows.
"""

from fleetlens_core.queries.limited.store import SHARED_INCIDENT, LimitedStore, OutsideError, SharedError

__all__ = ["SHARED_INCIDENT", "LimitedStore", "OutsideError", "SharedError"]
