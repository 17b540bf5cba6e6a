"""The `verdicts` table: the sampler's decisions to keep or drop traces. The highest version is current."""

from collections.abc import Mapping, Sequence

from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries.common import select_by_trace
from fleetlens_core.store import Store, Values
from fleetlens_core.store.feeds import Stream, publish_after_crash, write_batch

TABLE = "verdicts"


def publish_verdicts(store: Store, verdicts: Sequence[Verdict]) -> None:
    write_batch(store, Stream.VERDICTS, TABLE, verdicts)


def publish_verdicts_after_crash(store: Store, since: int) -> None:
    publish_after_crash(store, Stream.VERDICTS, TABLE, since)


def read_verdicts(store: Store, first_seen: Mapping[str, int], limits: Values = None) -> dict[str, Verdict]:
    """Return the current verdicts by trace id. `first_seen` maps each trace id to its `first_seen` time."""
    return select_by_trace(store, Verdict, TABLE, first_seen, limits)
