"""The layout of `steps` in which a replica reads only its slots, and the rewrite that gives it to a store."""

import pytest

from fleetlens_core.clock import DAY
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries.slots import owned_by
from fleetlens_core.queries.steps import steps_in_batches
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.migrations import by_slot, migrate, sort_steps_by_slot

ROWS = 20_000
EIGHTH = Slots.share(2, 8)
CONTENTS = "SELECT count(), sum(cityHash64(trace_id, batch_id, inserted_at, user_id)) FROM steps"


@pytest.fixture
def earlier(open_store, monkeypatch):
    """A store whose steps, from two days, are laid out as the first release left them."""
    with monkeypatch.context() as patch:
        patch.setattr(by_slot, "has_earlier_layout", lambda *_: True)
        settings, store = open_store(unshared=True)
    for day, batch_id in enumerate("ab"):
        store.command(
            "INSERT INTO steps (inserted_at, batch_id, trace_id, kind, user_id)"
            f" SELECT {store.clock.now() + day * DAY}, '{batch_id}', lower(hex(MD5(toString(number)))),"
            f" 'tool', toString(number) FROM numbers({ROWS})"
        )
    return settings, store


def rows_read_for(store, slots):
    table = "steps_local" if store.on_cluster else "steps"
    sql = f"EXPLAIN ESTIMATE SELECT name FROM {table} WHERE batch_id IN ['a'] AND {owned_by(slots)}"
    return store.rows(sql)[0][3]


def test_after_the_rewrite_a_replica_gets_the_same_steps_from_an_eighth_of_the_rows(earlier):
    settings, store = earlier
    contents, own = store.rows(CONTENTS), {step.trace_id for step in steps_in_batches(store, ["a"], EIGHTH)}
    assert rows_read_for(store, EIGHTH) == ROWS

    for _ in range(2):
        sort_steps_by_slot(store, settings)
    assert (migrate(store, settings), store.rows(CONTENTS)) == ([], contents)
    assert {step.trace_id for step in steps_in_batches(store, ["a"], EIGHTH)} == own
    assert len(own) <= rows_read_for(store, EIGHTH) < 0.18 * ROWS
    indexes = "SELECT name FROM system.data_skipping_indices WHERE database = currentDatabase() AND table"
    assert sorted(store.rows(f"{indexes} LIKE 'steps%'")) == [("by_response",), ("by_trace",)]


def test_nothing_starts_on_a_half_rewritten_store_and_the_rewrite_continues(earlier):
    settings, store = earlier
    contents = store.rows(CONTENTS)

    def fail_on_the_second_day(message):
        if "day 2" in message:
            raise StoreError("cut off")

    with pytest.raises(StoreError):
        sort_steps_by_slot(store, settings, fail_on_the_second_day)
    with pytest.raises(FleetlensError, match="--sort-by-slot"):
        migrate(store, settings)

    sort_steps_by_slot(store, settings)
    assert (migrate(store, settings), store.rows(CONTENTS)) == ([], contents)


def test_a_new_store_is_sorted_by_slot_only_on_a_server(store):
    keys = "SELECT groupArray(sorting_key) FROM system.tables WHERE database = currentDatabase() AND name"
    assert ("CRC32" in "".join(store.scalar(f"{keys} LIKE 'steps%'"))) == (not store.embedded)
