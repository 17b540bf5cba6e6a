"""Every renewal here also checks that no two replicas may act on the same work."""

import random

import pytest

from fleetlens_analytics.leases.keeper import Part
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.queries import leases
from fleetlens_core.store.errors import StoreError
from tests.support.replicas import Replicas

EVERY_SLOT = list(ALL_SLOTS)


@pytest.fixture
def replicas(open_store):
    return Replicas(*open_store())


def share(number, of):
    return list(Slots.share(number, of))


def before_next(monkeypatch, name, event):
    """Let something happen just before the next write or read of leases."""
    original = getattr(leases, name)

    def interrupted(*arguments):
        monkeypatch.setattr(leases, name, original)
        event()
        return original(*arguments)

    monkeypatch.setattr(leases, name, interrupted)


def test_a_lone_replica_has_all_the_work_after_one_renewal(replicas):
    lone = replicas.add(0, of=1)
    lone.keeper.tick()
    assert (lone.slots, lone.leads) == (EVERY_SLOT, True)


def test_at_start_up_a_slower_replicas_work_waits_for_it_but_not_for_ever(replicas):
    second = replicas.add(1, of=3)
    replicas.run(6, second)
    assert (second.slots, second.leads) == (share(1, 3), False)
    replicas.run(2, first := replicas.add(0, of=3), second)
    assert (first.slots, first.leads) == (share(0, 3), True)
    replicas.run(6, first, second)
    assert sorted(first.slots + second.slots) == EVERY_SLOT


def test_a_dead_leaders_work_is_taken_over_and_only_its_slots_go_back(replicas):
    _, second, third = replicas.start(3)
    own = [each.holding(Part.OWN) for each in (second, third)]
    replicas.run(8, second, third)
    assert (second.slots, second.leads) == (share(1, 3), False)
    replicas.run(2, second, third)
    assert (sorted(second.slots + third.slots), second.leads) == (EVERY_SLOT, True)

    replicas.run(6, first := replicas.add(0, of=3), second, third)
    assert [each.slots for each in (first, second, third)] == [share(n, 3) for n in range(3)]
    assert second.leads
    assert [each.holding(Part.OWN) for each in (second, third)] == own


def test_a_clean_shutdown_hands_over_at_the_next_renewal_even_during_start_up(replicas):
    replicas.run(2, first := replicas.add(0, of=2), second := replicas.add(1, of=2))
    first.keeper.end()
    replicas.run(2, second)
    assert (second.slots, second.leads) == (EVERY_SLOT, True)
    held = second.keeper.holdings
    replicas.run(14, second)
    assert second.keeper.holdings == held


def test_a_rollout_with_the_same_number_twice_and_a_new_count_moves_work_one_owner_at_a_time(replicas):
    old = replicas.start(2)
    new = [replicas.add(number, of=3) for number in range(3)]
    replicas.run(8, *old, *new)
    assert [each.slots for each in (*old, *new)] == [share(0, 3), share(1, 3), [], [], share(2, 3)]
    for each in old:
        each.keeper.end()
    replicas.run(2, *new)
    assert [each.slots for each in new] == [share(n, 3) for n in range(3)]
    assert new[0].leads


@pytest.mark.parametrize("earlier_count", [1, 2])
def test_during_an_upgrade_the_earlier_releases_replica_0_keeps_leading(replicas, earlier_count):
    second = replicas.add(1, of=2)
    for _ in range(3):
        replicas.store.command(
            "INSERT INTO cursors (reader, replicas, replica, position, inserted_at)"
            f" SELECT 'tracker', {earlier_count}, 0, 1, {replicas.store.insert_time()}"
        )
        replicas.wait(26)
        replicas.run(4, second)
    replicas.run(12, second)
    assert (second.slots, second.leads) == (share(1, 2), False)
    replicas.wait(60)
    replicas.run(12, second)
    assert (second.slots, second.leads) == (EVERY_SLOT, True)


def test_after_an_outage_nothing_moves_and_the_jobs_go_on_even_if_one_replica_is_slow(replicas):
    everyone = replicas.start(3)
    held = [each.keeper.holdings for each in everyone]
    replicas.store.command("RENAME TABLE leases TO away")
    replicas.wait(600)
    replicas.run(4, *everyone)
    assert not any(each.slots or each.leads for each in everyone)
    replicas.store.command("RENAME TABLE away TO leases")
    everyone[2].stuck = True  # its tracker has been waiting for ClickHouse
    replicas.run(8, everyone[2])
    everyone[2].stuck = False
    replicas.run(14, *everyone)
    assert [each.keeper.holdings for each in everyone] == held
    assert [each.slots for each in everyone] == [share(n, 3) for n in range(3)]


def test_while_writes_fail_only_one_replica_thinks_that_it_should_lead(replicas):
    replicas.store.command("ALTER TABLE leases ADD CONSTRAINT full CHECK version = 0")
    replicas.run(30, first := replicas.add(0, of=2), second := replicas.add(1, of=2))
    assert [each.keeper.should_lead for each in (first, second)] == [True, False]
    assert not first.leads


def test_a_replica_that_dies_during_an_outage_is_taken_over_after_it(replicas):
    _, second = replicas.start(2)
    replicas.wait(600)
    replicas.run(12, second)
    assert (second.slots, second.leads) == (EVERY_SLOT, True)


def test_a_paused_leader_is_fenced_before_the_takeover_and_starts_afresh(replicas):
    first, second = replicas.start(2)
    held = first.keeper.holdings
    replicas.run(8, second)
    assert (first.slots, first.leads, second.leads) == ([], False, False)
    replicas.run(4, second)
    lead = second.holding(Part.LEAD)
    replicas.run(8, first, second)
    assert all(each.fence.closed for each in held)
    assert (first.slots, second.holding(Part.LEAD)) == (share(0, 2), lead)


def test_jobs_do_not_resume_after_a_takeover_that_has_ended_again(replicas):
    first, second = replicas.start(2)
    held = first.keeper.holdings
    replicas.run(12, second)
    second.keeper.end()
    replicas.run(2, first)
    assert all(each.fence.closed for each in held)
    assert (first.slots, first.leads) == (EVERY_SLOT, True)


@pytest.mark.parametrize("statement", ["save_lease", "leases_renewed_after"])
def test_a_pause_in_the_middle_of_a_renewal_reopens_no_fence(replicas, monkeypatch, statement):
    first, second = replicas.start(2)
    held = first.keeper.holdings
    before_next(monkeypatch, statement, lambda: replicas.run(12, second))
    with pytest.raises(StoreError, match="took too long"):
        first.keeper.tick()
    assert all(each.fence.closed for each in held)
    replicas.run(8, first, second)
    assert (first.slots, second.leads) == (share(0, 2), True)


def test_of_two_that_claim_the_same_work_at_once_only_one_gets_it(replicas, monkeypatch):
    one, other = replicas.add(0, of=1), replicas.add(0, of=1)
    before_next(monkeypatch, "save_lease", other.keeper.tick)
    one.keeper.tick()
    assert (one.slots, other.slots) == ([], EVERY_SLOT)
    replicas.run(8, one, other)
    assert sorted(one.slots + other.slots) == EVERY_SLOT


def test_a_replica_whose_job_is_stuck_gives_its_work_up_and_gets_it_back_later(replicas):
    first, second = replicas.start(2)
    first.stuck = True
    replicas.run(16, first, second)
    assert (second.slots, second.leads) == (EVERY_SLOT, True)
    first.stuck = False
    replicas.run(6, first, second)
    assert first.slots == []
    replicas.wait(300)
    replicas.run(8, first, second)
    assert first.slots == share(0, 2)


def test_random_pauses_deaths_and_restarts_never_overlap_and_then_settle(replicas):
    rng = random.Random(4)
    running = replicas.start(3)
    for _ in range(8):
        number = rng.randrange(3)
        if rng.random() < 0.3:
            running[number].keeper.end()
            running[number] = replicas.add(number, of=3)
        elif rng.random() < 0.3:
            running[number] = replicas.add(number, of=3)
        replicas.run(rng.choice([2, 8, 12]), *rng.sample(running, rng.randint(1, 3)))
    replicas.run(20, *running)
    assert [each.slots for each in running] == [share(n, 3) for n in range(3)]
    assert sum(each.leads for each in running) == 1
