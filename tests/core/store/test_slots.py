import random
from collections import Counter

import pytest

from fleetlens_core.clock import SECOND
from fleetlens_core.model.slots import ALL_SLOTS, Slots, slot_of
from fleetlens_core.queries.slots import SLOT_IN_ID_ORDER, owned_by
from fleetlens_core.queries.trace_index import index_traces
from testkit.traces import START


@pytest.mark.parametrize("replicas", [1, 3, 8, 255, 256])
def test_the_replicas_shares_hold_each_slot_once_and_are_even(replicas):
    shares = [Slots.share(n, replicas) for n in range(replicas)]
    assert [slot for share in shares for slot in share] == list(ALL_SLOTS)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_slots_are_shown_as_ranges():
    assert (str(Slots([9, 0, 1, 2]) | Slots([10, 255])), str(ALL_SLOTS - ALL_SLOTS)) == (
        "0-2, 9-10, 255",
        "none",
    )


@pytest.mark.parametrize("front", ["", "0" * 16, "6710a3f2"])
def test_ids_are_spread_evenly_whatever_they_start_with(front):
    eighths = Counter(slot_of(f"{front}{n * 7919:0{32 - len(front)}x}") // 32 for n in range(8000))
    assert len(eighths) == 8
    assert max(eighths.values()) < 1150


@pytest.mark.parametrize("slots", [ALL_SLOTS, Slots(), Slots.share(1, 3) | Slots([0, 255])])
def test_sql_and_python_agree_on_the_slot_of_a_trace(store, slots):
    ids = [f"{n:032x}" for n in range(2000)]
    index_traces(store, dict.fromkeys(ids, 1))
    owned = store.rows(f"SELECT trace_id FROM trace_index WHERE {owned_by(slots)}")
    assert {trace_id for (trace_id,) in owned} == set(filter(slots.owns, ids))


@pytest.mark.parametrize("front", ["", "0" * 16, f"{START // SECOND:08x}", f"{START // 10**6:012x}"])
def test_the_slots_in_id_order_divide_each_kind_of_id_evenly(store, front):
    rng = random.Random(1)
    ids = [(front + rng.randbytes(16).hex())[:32] for _ in range(2000)]
    index_traces(store, dict.fromkeys(ids, START))
    owned = "SELECT groupArray(trace_id) FROM trace_index WHERE "
    shares = [store.scalar(owned + owned_by(Slots.share(n, 4), SLOT_IN_ID_ORDER)) for n in range(4)]

    assert sorted(trace_id for share in shares for trace_id in share) == sorted(ids)
    assert all(400 < len(share) < 600 for share in shares)
    assert front or sum(trace_id >= "4" for trace_id in shares[0]) < 5
