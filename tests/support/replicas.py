"""Analytics replicas on a simulated clock, each reduced to its lease."""

from contextlib import suppress

from fleetlens_analytics.leases.keeper import LeaseKeeper, Part
from fleetlens_core.clock import SECOND
from fleetlens_core.store.errors import StoreError


class Replica:
    def __init__(self, settings, store, number, of, **abilities):
        analytics = settings.analytics.model_copy(update={"replica": number, "replicas": of})
        self.settings = settings.model_copy(update={"analytics": analytics})
        self.stuck = False
        self.keeper = LeaseKeeper(self.settings, store, store.clock, lambda: self.stuck, **abilities)

    def holding(self, part):
        return next((each for each in self.keeper.holdings if each.claim.part is part), None)

    @property
    def slots(self):
        """The slots on which it may act now."""
        return sorted(
            slot for each in self.keeper.holdings if each.fence.is_open for slot in each.claim.slots
        )

    @property
    def leads(self):
        return bool((lead := self.holding(Part.LEAD)) and lead.fence.is_open)

    def renew(self):
        for holding in self.keeper.holdings:
            if holding.give_up_by is not None and not self.stuck:
                holding.fence.close()  # as the runtime does when the jobs have stopped
        with suppress(StoreError):
            while self.keeper.tick():
                pass


class Replicas:
    """`run` lets some of them renew their leases. The others are dead or paused for that time."""

    def __init__(self, settings, store):
        self.settings, self.store, self.clock = settings, store, store.clock
        self.all = []

    def add(self, number, of, **abilities):
        self.all.append(Replica(self.settings, self.store, number, of, **abilities))
        return self.all[-1]

    def start(self, count):
        """Start that many replicas, and run them until the start-up is over."""
        started = [self.add(number, count) for number in range(count)]
        self.run(12, *started)
        return started

    def run(self, seconds, *running):
        for _ in range(seconds // 2):
            self.wait(2)
            for replica in running:
                replica.renew()
                self.assert_no_overlap()

    def wait(self, seconds):
        self.clock.move_to(self.clock.now() + seconds * SECOND)

    def assert_no_overlap(self):
        slots = [slot for each in self.all for slot in each.slots]
        assert len(slots) == len(set(slots))
        assert sum(each.leads for each in self.all) <= 1
