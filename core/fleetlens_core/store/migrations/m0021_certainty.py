"""How sure a run's figures are, and who recorded its spans."""

from fleetlens_core.store.migrations.m0008_views import _RUNS, _plain, _view
from fleetlens_core.store.migrations.m0014_symptom_view import _COLUMNS as _SYMPTOMS
from fleetlens_core.store.migrations.m0015_looped_view import _COLUMNS as _LOOPED
from fleetlens_core.store.migrations.schema import AddColumns, Change, View

_COLUMNS = {
    "bounds": _plain("bounds", "Map(String, String)"),
    "doubts": _plain("doubts", "Array(String)"),
    # `llm_calls` was released as UInt32, and a view's column is never retyped.
    "known_llm_calls": "if(t.bounds['llm_calls'] = 'unknown', NULL, t.llm_calls)",
}

CHANGES: list[Change] = [
    AddColumns(
        table="summaries",
        columns=(
            "bounds Map(LowCardinality(String), LowCardinality(String))",
            "doubts Array(LowCardinality(String))",
            "gap_sources Map(LowCardinality(String), LowCardinality(String))",
            "services Array(LowCardinality(String))",
        ),
    ),
    View(name="runs", select="SELECT * FROM summaries FINAL WHERE is_run"),
    _view("fleet_runs", "summaries", "t.is_run", _RUNS | _SYMPTOMS | _LOOPED | _COLUMNS),
]
