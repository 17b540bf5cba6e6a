"""The `scores` table. A score that names only a response id has an empty `trace_id`, and is "unlinked"."""

from collections.abc import Iterable, Sequence

from fleetlens_core.model.owners import is_inside
from fleetlens_core.model.score import Score, Source
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries.common import IN_BATCHES, OF_TRACES
from fleetlens_core.queries.slots import owned_by
from fleetlens_core.queries.summaries import find_summaries
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.feeds import Stream, batch_floor, write_batch

TABLE = "scores"

BY_PERSON = f"source = '{Source.PERSON.value}'"

_MAX_PER_TRACE = 100_000
_TRACKED = f"NOT ({BY_PERSON})"


def insert_scores(store: Store, scores: Sequence[Score], batch_id: str) -> None:
    """Insert scores as part of a batch that the caller publishes. A repeat of the same batch is skipped."""
    for score in scores:
        score.batch_id = batch_id
    store.insert(TABLE, scores, batch_id)


def publish_scores(store: Store, scores: Sequence[Score]) -> None:
    write_batch(store, Stream.SPANS, TABLE, scores)


def scores_in_batches(store: Store, batch_ids: Sequence[str], slots: Slots) -> list[Score]:
    clauses = f"FROM scores WHERE {IN_BATCHES} AND trace_id != '' AND {_TRACKED} AND {owned_by(slots)}"
    return store.select(Score, clauses, {"ids": list(batch_ids)})


def scores_of_traces(store: Store, trace_ids: Iterable[str]) -> list[Score]:
    """Return the traces' scores, except people's. Each trace's newest batch comes first."""
    clauses = (
        f"FROM scores WHERE {OF_TRACES} AND {_TRACKED}"
        f" ORDER BY batch_id DESC LIMIT {_MAX_PER_TRACE} BY trace_id"
    )
    return [score for ids in in_chunks(trace_ids) for score in store.select(Score, clauses, {"ids": ids})]


def people_scores(store: Store, trace_ids: Iterable[str], limits: Values = None) -> dict[str, Score]:
    """Return the latest score that a person gave to each trace. It has no value if it was withdrawn."""
    clauses = (
        f"FROM scores WHERE {OF_TRACES} AND {BY_PERSON}"
        " ORDER BY scored_at DESC, batch_id DESC LIMIT 1 BY trace_id"
    )
    return {
        score.trace_id: score
        for ids in in_chunks(trace_ids)
        for score in store.select(Score, clauses, {"ids": ids}, limits)
    }


def grader_scores(store: Store, trace_id: str, limit: int, limits: Values = None) -> list[Score]:
    """Return the scores that graders sent for a trace, newest first, except another team's."""
    scores = store.select(
        Score,
        "FROM scores WHERE trace_id = {id:String} AND source = {source:String}"
        f" ORDER BY scored_at DESC LIMIT {limit:d}",
        {"id": trace_id, "source": Source.GRADER.value},
        limits,
    )
    runs = find_summaries(store, {score.trace_id for score in scores if score.within}, limits)
    owners = runs[trace_id].owners if runs else {}
    return [score for score in scores if is_inside(owners, score.within)]


def unlinked_scores_in_batches(store: Store, batch_ids: Sequence[str]) -> list[Score]:
    return store.select(Score, f"FROM scores WHERE trace_id = '' AND {IN_BATCHES}", {"ids": list(batch_ids)})


def latest_unlinked_scores(store: Store, since: int, limit: int) -> list[Score]:
    """Return the latest `limit` unlinked scores that were received after `since`, oldest first."""
    return store.select(
        Score,
        "FROM scores WHERE trace_id = '' AND batch_id >= {floor:String}"
        " ORDER BY batch_id DESC LIMIT {limit:UInt32}",
        {"floor": batch_floor(since), "limit": limit},
    )[::-1]
