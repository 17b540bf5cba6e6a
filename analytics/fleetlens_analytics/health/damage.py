"""The table `damage`, and how to tell a person what it holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from fleetlens_core.model.health import SPOOL, Damage
from fleetlens_core.store import Store, Values

_MOST_IDS = 100_000
_MOST_REPAIRS = 1000
# Every row of these tables can be worked out again, or was needed only for a moment.
_NOTHING_LOST = {
    "batches": "Work that was waiting has been queued again.",
    "trace_index": "They have been rebuilt from the summaries.",
    "cursors": "Some work may be repeated.",
    "process_health": "Nothing that matters was in them.",
    "schema_migrations": "Nothing that matters was in them.",
}
REBUILT_FROM_STEPS = ("summaries", "findings")


@dataclass(frozen=True)
class DamagedPlace:
    """All the damage to one table, or to the spools, since some time."""

    place: str
    files: int
    uncounted_files: int
    rows: int
    """In the files that could be counted."""
    repaired: bool
    rebuilt_traces: int
    lost_traces: int
    first_found: int
    last_found: int

    @property
    def description(self) -> str:
        return f"{self._what()} {self._outcome()}"

    def _what(self) -> str:
        unit = "span" if self.place == SPOOL else "row"
        if self.uncounted_files == self.files:
            size = f"an unknown number of {unit}s"
        else:
            size = f"{'at least ' if self.uncounted_files else ''}{_counted(self.rows, unit)}"
        if self.place == SPOOL:
            return f"A collector could not load {size}, in {_counted(self.files, 'spool file')}."
        return f"The table {self.place} had {_counted(self.files, 'damaged part')}, with {size}."

    def _outcome(self) -> str:
        if self.place == SPOOL:
            return "The files are kept in its spool's set-aside folder."
        if not self.repaired:
            return "Fleetlens is rebuilding what it can."
        if self.place not in REBUILT_FROM_STEPS:
            return _NOTHING_LOST.get(self.place, "Fleetlens cannot rebuild those rows.")
        text = f"Rebuilt from steps: {_counted(self.rebuilt_traces, 'trace')}."
        if self.lost_traces:
            text += f" Lost, because the steps have expired: {_counted(self.lost_traces, 'trace')}."
        return f"{text} Findings on cohorts cannot be rebuilt." if self.place == "findings" else text


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def record(store: Store, damage: Sequence[Damage]) -> None:
    store.insert("damage", damage)


def recorded_ids(store: Store) -> set[str]:
    """Of the damaged parts of tables."""
    sql = f"SELECT id FROM damage WHERE place != '{SPOOL}' ORDER BY found_at DESC LIMIT {_MOST_IDS}"
    return {damage_id for (damage_id,) in store.rows(sql)}


def unrepaired(store: Store) -> list[Damage]:
    return store.select(
        Damage, f"FROM damage FINAL WHERE NOT repaired ORDER BY found_at LIMIT {_MOST_REPAIRS}"
    )


def damaged_places(store: Store, since: int, limits: Values = None) -> list[DamagedPlace]:
    # Each repair counts the traces of a whole partition, so two repairs of one must not be added up.
    rows = store.rows(
        "SELECT place, sum(files), sum(uncounted), sum(counted_rows), min(done), sum(rebuilt), sum(lost),"
        " min(first_found), max(last_found) FROM ("
        "SELECT place, count() AS files, countIf(rows IS NULL) AS uncounted,"
        " sum(ifNull(rows, 0)) AS counted_rows, min(repaired) AS done, max(rebuilt_traces) AS rebuilt,"
        " max(lost_traces) AS lost, min(found_at) AS first_found, max(found_at) AS last_found"
        " FROM damage FINAL WHERE found_at >= {since:Int64} GROUP BY place, partition"
        ") GROUP BY place ORDER BY place",
        {"since": since},
        limits,
    )
    return [DamagedPlace(*row) for row in rows]
