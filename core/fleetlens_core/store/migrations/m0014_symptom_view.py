"""Adds a run's symptoms to the view `fleet_runs`."""

from fleetlens_core.store.migrations.m0008_views import _RUNS, _measure, _view
from fleetlens_core.store.migrations.schema import Change

_NAMES = (
    "arraySort(arrayMap(key -> substring(key, 9),"
    " arrayFilter(key -> startsWith(key, 'symptom:') AND t.measures[key] > 0, mapKeys(t.measures))))"
)
# An array cannot be NULL, so `has_symptom` says whether an empty one means none or unknown.
_COLUMNS = {
    "symptoms": f"CAST({_NAMES}, 'Array(String)')",
    "has_symptom": f"CAST({_measure('symptom_rate')}, 'Nullable(Bool)')",
}

CHANGES: list[Change] = [_view("fleet_runs", "summaries", "t.is_run", _RUNS | _COLUMNS)]
