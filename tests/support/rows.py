"""Builders for the rows that analytics writes, for tests of the code that reads those rows."""

import hashlib

from fleetlens_core.clock import SECOND
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.run import Run, State
from fleetlens_core.queries.summaries import insert_summaries
from fleetlens_core.queries.trace_index import index_traces
from testkit.traces import START


def trace_id(number):
    return hashlib.sha256(str(number).encode()).hexdigest()[:32]


def run_row(number, *, at=START, dimensions=None, **fields):
    dimensions = {"agent": "support", **(dimensions or {})}
    defaults = {
        "is_run": True,
        "agent": dimensions["agent"],
        "model": dimensions.get("model", ""),
        "first_seen": at,
        "started_at": at,
        "ended_at": at + SECOND,
        "state": State.COMPLETE,
        "version": 1,
    }
    return Run(trace_id=trace_id(number), dimensions=dimensions, **{**defaults, **fields})


def finding_row(number, **fields):
    defaults = {"kind": Kind.LOOP, "summary": "A loop.", "detected_at": START, "version": 1}
    return Finding(id=f"finding-{number}", **{**defaults, **fields})


def put_runs(store, *runs):
    insert_summaries(store, runs)
    index_traces(store, {run.trace_id: run.first_seen for run in runs})
