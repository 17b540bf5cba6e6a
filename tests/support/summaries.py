"""Summaries of closed runs, written as the tracker would write them, for tests that need thousands."""

import random

from fleetlens_core.clock import SECOND
from fleetlens_core.model.run import Outcome, Run, RunScore, State
from fleetlens_core.model.score import Source
from fleetlens_core.store.feeds import Stream, write_batch

_RANDOM = random.Random(0)


def summary(at, dimensions=None, *, score=None, seconds=5, **fields):
    """Return the summary of a successful, complete run that started `at`. `fields` override its fields."""
    dimensions = {"agent": "support", **(dimensions or {})}
    ended = at + int(seconds * SECOND)
    known = {
        "trace_id": _RANDOM.randbytes(16).hex(),
        "is_run": True,
        "has_root": True,
        "agent": dimensions["agent"],
        "service": dimensions.get("service", ""),
        "model": dimensions.get("model", ""),
        "dimensions": dimensions,
        "started_at": at,
        "ended_at": ended,
        "first_seen": ended,
        "last_seen": ended,
        "first_closed": ended,
        "state": State.COMPLETE,
        "outcome": Outcome.OK,
        "version": 1,
    }
    run = Run(**{**known, **fields})
    return run if score is None else scored(run, score, ended)


def scored(run, value, at):
    value = float(value)
    run.scores = {"success": value}
    run.score_details = [
        RunScore(
            name="success",
            source=Source.GRADER,
            value=value,
            label="",
            quality=value,
            failing=value < 0.5,
            scored_at=at,
        )
    ]
    return run


def write(store, runs):
    """Move the clock to the last run's arrival, and publish the summaries as one batch."""
    store.clock.move_to(max(run.last_seen for run in runs))
    write_batch(store, Stream.RUNS, "summaries", runs)
