"""Which live process should do which work. Every process computes this, and gets the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fleetlens_core.model.lease import Lease
from fleetlens_core.model.slots import ALL_SLOTS, Slots


@dataclass(frozen=True)
class Work:
    own: Slots = field(default_factory=Slots)
    """The slots that go with the process's replica number. Another replica's death does not change them."""
    taken_over: Slots = field(default_factory=Slots)
    """Its part of the slots of the replicas that are missing."""
    leads: bool = False


def assign(live: Sequence[Lease]) -> dict[str, Work]:
    """Return each process's work. Every slot goes to exactly one, and exactly one leads, if any is able to.

    - The leader stays the leader, even when a replica with a lower number returns.
    - Of two processes with the same number, the older one keeps the slots, and the other waits.
    - If they disagree about the number of replicas, the newest process is right. So a rollout divides the
      slots again only once.
    """
    if not live:
        return {}
    in_order = sorted(live, key=lambda each: (each.replica, each.since, each.process))
    replicas = max(live, key=lambda each: (each.since, each.process)).replicas

    able = _unless_stuck([each for each in in_order if each.can_hold_slots])
    by_number = {each.replica: each for each in reversed(able) if each.replica < replicas}
    own = {each.process: Slots.share(number, replicas) for number, each in sorted(by_number.items())}
    unowned = ALL_SLOTS - Slots(slot for slots in own.values() for slot in slots)
    taken_over = _divide(unowned, list(own) or [each.process for each in able])

    candidates = _unless_stuck([each for each in in_order if each.can_lead])
    leader = min(candidates, key=lambda each: not each.leads, default=None)
    return {
        each.process: Work(
            own.get(each.process, Slots()), taken_over.get(each.process, Slots()), each is leader
        )
        for each in live
    }


def _unless_stuck(leases: list[Lease]) -> list[Lease]:
    """Leave out the stuck processes. If all are stuck, moving the work would not help."""
    return [each for each in leases if not each.stuck] or leases


def _divide(slots: Slots, processes: Sequence[str]) -> dict[str, Slots]:
    """Give each process an equal number of neighbouring slots, which are cheaper to read."""
    numbers, count = list(slots), len(processes)
    return {
        process: Slots(numbers[at * len(numbers) // count : (at + 1) * len(numbers) // count])
        for at, process in enumerate(processes)
    }
