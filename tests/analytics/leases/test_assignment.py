import random

from fleetlens_analytics.leases.assignment import Work, assign
from fleetlens_core.model.lease import Lease
from fleetlens_core.model.slots import ALL_SLOTS, Slots


def lease(replica, replicas=3, **fields):
    return Lease(**{"process": str(replica), **fields}, replica=replica, replicas=replicas)


def leaders(work):
    return [process for process, each in work.items() if each.leads]


def test_while_all_run_each_has_its_share_and_the_first_leads():
    assert assign([lease(n) for n in (2, 0, 1)]) == {
        str(n): Work(Slots.share(n, 3), leads=n == 0) for n in range(3)
    }


def test_survivors_keep_their_own_slots_and_share_the_missing_ones():
    work = assign([lease(1), lease(2)])
    assert [work[each].own for each in "12"] == [Slots.share(1, 3), Slots.share(2, 3)]
    assert [str(work[each].taken_over) for each in "12"] == ["0-41", "42-84"]
    assert leaders(work) == ["1"]


def test_the_leader_stays_when_a_lower_replica_returns():
    assert leaders(assign([lease(0), lease(1), lease(2, leads=True)])) == ["2"]


def test_a_second_process_with_the_same_number_waits():
    work = assign([lease(0, 1, process="new", since=2), lease(0, 1, process="old", since=1)])
    assert work == {"old": Work(ALL_SLOTS, leads=True), "new": Work()}


def test_the_newest_process_decides_the_number_of_replicas():
    grown = assign([lease(0, 2), lease(1, 2), lease(2, 3, since=1)])
    assert [grown[str(n)].own for n in range(3)] == [Slots.share(n, 3) for n in range(3)]
    shrunk = assign([lease(0, 3), lease(1, 2, since=1), lease(2, 3)])
    assert [shrunk[str(n)].own for n in range(3)] == [Slots.share(0, 2), Slots.share(1, 2), Slots()]


def test_a_stuck_replica_gets_nothing_unless_all_are_stuck():
    assert assign([lease(0, 2, stuck=True, leads=True), lease(1, 2)])["0"] == Work()
    both = assign([lease(0, 2, stuck=True, leads=True), lease(1, 2, stuck=True)])
    assert both["0"] == Work(Slots.share(0, 2), leads=True)


def test_a_replica_is_never_given_work_whose_secrets_it_lacks():
    assert assign([lease(1, 2, can_lead=False)])["1"] == Work(Slots.share(1, 2), Slots.share(0, 2))
    assert assign([lease(1, 2, can_hold_slots=False)])["1"] == Work(leads=True)


def test_any_mix_of_processes_covers_each_slot_once_and_has_one_leader_in_any_order():
    rng = random.Random(1)
    for _ in range(300):
        live = []
        for number in range(rng.randint(1, 8)):
            replicas = rng.choice([1, 2, 3, 7, 256])
            flags = {name: rng.random() < 0.3 for name in ("stuck", "leads")}
            live.append(
                lease(rng.randrange(replicas), replicas, process=str(number), since=rng.randrange(3), **flags)
            )
        work = assign(live)
        assert sorted(slot for each in work.values() for slot in (*each.own, *each.taken_over)) == list(
            ALL_SLOTS
        )
        assert len(leaders(work)) == 1
        assert assign(rng.sample(live, len(live))) == work
