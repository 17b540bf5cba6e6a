"""Fills an embedded store with a long history of runs.

A few thousand synthetic runs go through the real pipeline. Their rows become templates, called "models"
here, which ClickHouse copies with new ids and times.
"""

import random
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.speed.past_runs import MODEL_RUNS, SERVICES, made_up_run, record
from fleetlens.replay.simulation import Simulation
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND, SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.traces import START

NOW = START + 30 * DAY + 18 * HOUR + 30 * MINUTE
HOT_WINDOW = 6 * HOUR

_MODELLED_AT = START
_TABLES = ("summaries", "verdicts", "findings", "hot_spans", "steps", "scores")
# Each statement makes one part in each partition.
_BULK = {
    "max_execution_time": 600,
    "min_insert_block_size_rows": 10**7,
    "min_insert_block_size_bytes": 2**32,
    "optimize_on_insert": 0,
}
_TRACE_ID = "lower(hex(sipHash128(toUInt64({}))))"


@contextmanager
def opened(directory):
    # Turn `first_runs` off, or the templates would be kept far more often than an established fleet's runs.
    settings = Settings(data_dir=directory, sampling={"entry_points": SERVICES, "first_runs": 0})
    with closing(Store(settings, SimulatedClock(_MODELLED_AT))) as store:
        migrate(store, settings)
        yield settings, store


@dataclass(frozen=True)
class Past:
    """A history of runs that arrive at a steady rate until `NOW`, numbered in order of arrival."""

    store: Store
    runs: int
    length: int

    def trace_ids(self, numbers):
        sql = f"SELECT arrayMap(n -> {_TRACE_ID.format('n')}, {{numbers:Array(UInt64)}})"
        return self.store.scalar(sql, {"numbers": numbers})

    def number_at(self, instant):
        """Return the number of the first run to arrive at or after this time."""
        return max(0, min(self.runs, self.runs - (NOW - instant) // (self.length // self.runs)))

    def make_models(self, settings):
        store, rng = self.store, random.Random(0)
        simulation = Simulation(settings, store)
        traces = [made_up_run(n, rng, _MODELLED_AT - MINUTE) for n in range(MODEL_RUNS)]
        simulation.load([record(trace, trace.spans, _MODELLED_AT) for trace in traces])
        simulation.finish()
        for table in _TABLES:
            final = "FINAL" if table in ("summaries", "verdicts", "findings") else ""
            store.command(
                f"CREATE TABLE model_{table} ENGINE = Memory AS SELECT *,"
                f" toUInt64(indexOf({{ids:Array(String)}}, trace_id)) AS model_number FROM {table} {final}",
                {"ids": [trace.id for trace in traces]},
            )
        for (table,) in store.rows(
            "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
            " AND name NOT LIKE '%migration%'"
        ):
            store.command(f"TRUNCATE TABLE {table}")
        store.clock.move_to(NOW)

    def stretches(self):
        """Return the time range of each ClickHouse part. Newer ranges are shorter, as after real merges."""
        ages = [0, MINUTE, 5 * MINUTE, 20 * MINUTE, HOUR, 3 * HOUR, *range(6 * HOUR, self.length, 6 * HOUR)]
        ends = [NOW - age for age in (*ages, self.length)][::-1]
        return list(pairwise(ends))

    def add_runs(self, since, until, superseded=0.0):
        """Insert runs. `superseded` is the share that still have an older, unmerged row as an open run."""
        scaled = {name: f"toInt64(m.{name} * size)" for name in ("input_tokens", "output_tokens")}
        summary = {
            **scaled,
            "cost_usd": "m.cost_usd * size",
            "session_id": "session",
            "started_at": "m.started_at + shift",
            "ended_at": "m.ended_at + shift",
            "first_seen": "arrival",
            "hour": f"intDiv(arrival, {HOUR})",
            "last_seen": "arrival",
            "first_closed": "arrival",
            "first_batch": "batch",
            "last_batch": "batch",
            "finding_ids": "arrayMap(each -> lower(hex(sipHash64(each, n))), m.finding_ids)",
        }
        if superseded:
            earlier = {"state": "'open'", "outcome": "'unknown'", "first_closed": "0", "version": "1"}
            drawn = f"cityHash64(n, 'open') % 1000 < {superseded * 1000}"
            self._copy("summaries", since, until, summary | earlier, drawn)
        self._copy("summaries", since, until, summary)
        verdict = {"first_seen": "arrival", "hour": summary["hour"], "final": f"arrival < {NOW - HOT_WINDOW}"}
        self._copy("verdicts", since, until, verdict)
        finding = {"id": "lower(hex(sipHash64(m.id, n)))", "detected_at": "m.detected_at + shift"}
        self._copy("findings", since, until, finding | {"session_id": "session"})
        self._copy("scores", since, until, {"scored_at": "m.scored_at + shift"})
        self.store.command(
            "INSERT INTO trace_index (trace_id, first_seen, inserted_at)"
            f" SELECT new_id, arrival, arrival FROM {self._numbered(since, until)}",
            limits=_BULK,
        )

    def add_steps(self, since, until):
        times = {name: f"m.{name} + shift" for name in ("started_at", "ended_at")}
        response = "if(m.response_id = '', '', lower(hex(sipHash64(m.response_id, n))))"
        self._copy("steps", since, until, times | {"session_id": "session", "response_id": response})

    def add_spans(self, since, until):
        """Insert all spans within the hot window, and only the spans of kept traces before it."""
        times = {name: f"m.{name} + shift" for name in ("start_time", "end_time")}
        if since >= NOW - HOT_WINDOW:
            self._copy("hot_spans", since, until, times)
        else:
            kept = "model_number IN (SELECT model_number FROM model_verdicts WHERE kept)"
            self._copy("spans", since, until, times, kept, models="hot_spans")

    def _numbered(self, since, until):
        first, last = self.number_at(since), self.number_at(until)
        return f"""(
            SELECT number AS n, {_TRACE_ID.format("n")} AS new_id,
                1 + cityHash64(n) % {MODEL_RUNS} AS model_number,
                {NOW} - toInt64({self.runs} - n) * {self.length // self.runs} AS arrival,
                arrival - {_MODELLED_AT} AS shift, 0.5 + cityHash64(n, 'size') % 1000 / 1000 AS size,
                lower(hex(sipHash64(intDiv(2 * n, 5)))) AS session,
                concat(lower(hex(intDiv(arrival, {SECOND}) * {SECOND})), '000000000000') AS batch
            FROM numbers({first}, {last - first})
        )"""

    def _copy(self, table, since, until, changed, where="1", models=None):
        changed = {"trace_id": "new_id", "inserted_at": "arrival", "batch_id": "batch", **changed}
        stored = self.store.rows(
            "SELECT name FROM system.columns WHERE database = currentDatabase() AND table = {table:String}"
            " AND default_kind IN ('', 'DEFAULT')",
            {"table": table},
        )
        columns = {name: changed.get(name, f"m.{name}") for (name,) in stored}
        self.store.command(
            f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(columns.values())}"
            f" FROM (SELECT * FROM {self._numbered(since, until)} WHERE {where}) AS r"
            f" JOIN model_{models or table} AS m ON m.model_number = r.model_number",
            limits=_BULK,
        )
