"""The verdicts that traces already have, found without reading the hour's.

Trace ids are random, so a look-up of a few hundred reads every verdict of their hours. But a trace is judged
only once it has closed, unless someone asked to keep it. So a trace that has just closed for the first time
can have a verdict only among those written since, or among the few on open traces, which are remembered.
"""

from collections.abc import Collection, Iterable, Sequence

from fleetlens_core.clock import SECOND
from fleetlens_core.model.run import Run
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries import lookup
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import LOOKBACK, Manifest

_MOST_OPEN = 200_000
_CLOCK_SKEW = 30 * SECOND  # the most that is allowed between the servers of a cluster


class EarlierVerdicts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._judged_open: set[str] = set()
        self._watching_since: int | None = None
        """`_judged_open` is complete for the traces first seen after this."""

    def of(
        self, runs: Collection[Run], asked: Collection[str], manifests: Sequence[Manifest]
    ) -> dict[str, Verdict]:
        """Each run is in `asked`, or closed and in one of these batches."""
        if self._watching_since is None or len(self._judged_open) > _MOST_OPEN:
            self._judged_open, self._watching_since = set(), self._store.now() + _CLOCK_SKEW
        just_closed, others = {}, {}
        for run in runs:
            if (
                run.first_seen > self._watching_since
                and run.trace_id not in asked
                and run.trace_id not in self._judged_open
                and run.first_closed > manifests[0].published_at - LOOKBACK
            ):
                just_closed[run.trace_id] = run
            else:
                others[run.trace_id] = run.first_seen
        for ids in in_chunks(just_closed):
            judged = self._store.rows(
                "SELECT DISTINCT trace_id FROM verdicts"
                " WHERE inserted_at >= {since:Int64} AND trace_id IN {ids:Array(String)}",
                {"since": min(just_closed[each].first_closed for each in ids) - _CLOCK_SKEW, "ids": ids},
            )
            others |= {each: just_closed[each].first_seen for (each,) in judged}
        return lookup.verdicts(self._store, others)

    def before_writing(self, verdicts: Iterable[Verdict]) -> None:
        """An insert that reports a failure may still have been applied."""
        self._judged_open.update(verdict.trace_id for verdict in verdicts if not verdict.closed)

    def after_writing(self, verdicts: Iterable[Verdict]) -> None:
        self._judged_open.difference_update(verdict.trace_id for verdict in verdicts if verdict.closed)
