"""Adds `looped` to the view `fleet_runs`.

A migration never changes, so this has its own copy of `queries.summaries.LOOPED_RUN`. A test compares them.
"""

from fleetlens_core.store.migrations.m0008_views import _RUNS, _measure, _view
from fleetlens_core.store.migrations.m0014_symptom_view import _COLUMNS as _SYMPTOMS
from fleetlens_core.store.migrations.schema import Change

_COLUMNS = {"looped": f"CAST(ifNull({_measure('looped')} > 0, has(t.finding_kinds, 'loop')), 'Bool')"}

CHANGES: list[Change] = [_view("fleet_runs", "summaries", "t.is_run", _RUNS | _SYMPTOMS | _COLUMNS)]
