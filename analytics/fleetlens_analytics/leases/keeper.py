"""The job that keeps this process's lease, and through it the right to do some of the work.

ClickHouse has no compare-and-swap, but a finished insert is visible to every later read. So a process first
writes what it claims, and then reads the other leases. Of two that claim the same work, at least one sees the
other. It gets the work only if no live lease claims any of it.

A lease is live for `analytics.takeover_after` from its insert, by the store's clock. Its fences stay open for
four fifths of that time, counted from before the insert, by the process's own clock. So the process stops
before another may start, and no two clocks have to agree.
"""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

from msgspec.structs import replace

from fleetlens_analytics.health.part_check import PartCheck
from fleetlens_analytics.leases.assignment import Work, assign
from fleetlens_core.clock import MINUTE, SECOND, Clock, nanoseconds
from fleetlens_core.model.lease import Lease, StoredLease
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries import leases
from fleetlens_core.queries.cursors import replicas_of_earlier_release
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TRACKER
from fleetlens_core.store.fence import Fence

_LOG = logging.getLogger(__name__)

HANDOVER_LIMIT = 10 * SECOND
"""How long jobs get to finish their ticks when their work goes to another replica. Then they are fenced."""

_RENEWALS_PER_LEASE = 5
_FASTER_IN_HANDOVER = 4
_STAYS_STUCK_FOR = (
    5 * MINUTE
)  # giving up the work may end the fault, and the work must not come straight back
_CHECK_TABLE_EVERY = MINUTE
_EARLIER_RELEASE_SEEN_FOR = 75 * SECOND  # its tracker saves its position every 30 seconds


class Part(Enum):
    """The parts of the work. Each has its own jobs, so a change in one does not stop the others."""

    OWN = "own"
    TAKEN_OVER = "taken_over"
    LEAD = "lead"


@dataclass(frozen=True)
class Claim:
    part: Part
    slots: Slots = field(default_factory=Slots)

    def overlaps(self, lease: Lease) -> bool:
        return lease.leads if self.part is Part.LEAD else not self.slots.numbers.isdisjoint(lease.slots)

    def ever_overlapped(self, lease: Lease) -> bool:
        return self.overlaps(replace(lease, slots=lease.ever_slots, leads=lease.ever_led))

    def __str__(self) -> str:
        return "the leader's jobs" if self.part is Part.LEAD else f"slots {self.slots}"


@dataclass(eq=False)
class Holding:
    """A claim that has succeeded. It ends when its fence is closed, and is never resumed."""

    claim: Claim
    fence: Fence
    give_up_by: int | None = None
    """Set when the work should go to another process. Stop its jobs, and then close the fence."""

    @property
    def is_wanted(self) -> bool:
        return self.give_up_by is None and not self.fence.closed


class LeaseKeeper:
    """Writes this process's lease, and reads the others. Holds in memory the leases of the last read.

    `steady` measures how long ago the last renewal was. `is_stuck` returns True while a job is dead or stuck.
    """

    name = "lease"

    def __init__(
        self,
        settings: Settings,
        store: Store,
        steady: Clock,
        is_stuck: Callable[[], bool] = lambda: False,
        *,
        can_lead: bool = True,
        can_hold_slots: bool = True,
    ) -> None:
        self.holdings: tuple[Holding, ...] = ()
        """It is replaced as a whole, so any thread can read it."""
        self._settings, self._store, self._steady, self._is_stuck = settings, store, steady, is_stuck
        self._lasts = nanoseconds(settings.analytics.takeover_after)
        self._renew_every = self._lasts // _RENEWALS_PER_LEASE
        self.interval = self._renew_every / SECOND
        self._lease = Lease(
            process=secrets.token_hex(8),
            replica=settings.analytics.replica,
            replicas=settings.analytics.replicas,
            can_lead=can_lead,
            can_hold_slots=can_hold_slots,
        )
        self._assigned = Work(leads=self._lease.replica == 0)
        self._written: set[Claim] = set()
        self._live: list[StoredLease] = []
        self._claims_seen: dict[str, int] = {}
        # By the steady clock:
        self._valid_until = self._stuck_until = self._check_table_at = 0
        # By the store's clock:
        self._started_at = self._read_at = self._judged_at = self._grace_until = 0
        self._interrupted = False
        self._may_be_upgrading = True

    @property
    def should_lead(self) -> bool:
        """True if this process was the one to lead at the last read, even if it could not write its claim."""
        return self._assigned.leads

    def tick(self) -> bool:
        try:
            return self._renew()
        except StoreError:
            self._interrupted, self.interval = True, self._renew_every / SECOND
            self._check_table()
            raise

    def end(self) -> None:
        """Give up all work, and tell the others that they need not wait. Call this after the last tick."""
        for holding in self.holdings:
            holding.fence.close()
        self.holdings, self._lease = (), replace(self._lease, ended=True)
        self._write([])

    def _renew(self) -> bool:
        if self._has_lapsed():
            self._read()  # first, so that work which has been taken over is not claimed again
        self._give_up_work()
        claims = self._free_claims()
        valid_until = self._steady.now() + self._lasts - self._renew_every
        self._write(claims)
        self._read()
        if self._steady.now() >= valid_until:
            raise StoreError(
                "Renewing the lease took too long. If this goes on, raise analytics.takeover_after."
            )

        self._valid_until = valid_until
        for holding in self.holdings:
            holding.fence.extend(valid_until)
        won = [claim for claim in claims if not any(map(claim.overlaps, self._live))]
        self.holdings += tuple(Holding(claim, Fence(self._steady, valid_until)) for claim in won)
        self._give_up_work()
        self.interval = self._wait() / SECOND
        return not claims and bool(self._free_claims())

    def _has_lapsed(self) -> bool:
        return self._steady.now() >= self._valid_until

    def _write(self, new_claims: Sequence[Claim]) -> None:
        # Just after an outage, the jobs are still in the ticks that it held up.
        if self._read_at >= self._grace_until and self._is_stuck():
            self._stuck_until = self._steady.now() + _STAYS_STUCK_FOR
        self._written = {*(holding.claim for holding in self.holdings), *new_claims}
        slots = {slot for claim in self._written for slot in claim.slots}
        leads = Claim(Part.LEAD) in self._written
        self._lease = replace(
            self._lease,
            stuck=self._steady.now() < self._stuck_until,
            slots=sorted(slots),
            leads=leads,
            ever_slots=sorted(slots.union(self._lease.ever_slots)),
            ever_led=leads or self._lease.ever_led,
            claims=self._lease.claims + len(new_claims),
            version=self._lease.version + 1,
        )
        leases.save_lease(self._store, self._lease)

    def _read(self) -> None:
        """Read the other leases, and work out the assignment."""
        now = self._store.now()
        if not self._read_at:
            self._started_at = self._read_at = self._judged_at = now
            self._lease = replace(self._lease, since=now)
        found = leases.leases_renewed_after(self._store, self._judged_at - self._lasts)
        others = [each for each in found if each.process != self._lease.process]

        # If this process could not renew, perhaps none could. Time then stands still for the other leases,
        # until they have had a whole period in which to renew.
        if self._interrupted or now - self._read_at > self._lasts // 2:
            self._grace_until = now + self._lasts
        if self._has_lapsed():
            self._lose_work(
                [each for each in others if each.claims > self._claims_seen.get(each.process, 0)], now
            )
        self._interrupted, self._read_at = False, now
        if now >= self._grace_until:
            self._judged_at = now

        recent = [each for each in others if each.inserted_at > self._judged_at - self._lasts]
        self._live = [each for each in recent if not each.ended]
        # A claim on this process's work may still succeed once this lease has run out, so it stays news.
        self._claims_seen = {
            each.process: each.claims
            for each in others
            if not any(holding.claim.overlaps(each) for holding in self.holdings)
        }
        self._assigned = assign([self._lease, *self._live, *self._stand_ins(recent)])[self._lease.process]

    def _lose_work(self, claimants: Sequence[Lease], now: int) -> None:
        """End the holdings that may have been taken over while the lease had run out.

        What their jobs have in memory is out of date, even if the work is free again.
        """
        for holding in self.holdings:
            if any(map(holding.claim.ever_overlapped, claimants)):
                _LOG.warning("This replica's lease ran out, and another has taken over %s", holding.claim)
                holding.fence.close()
                if holding.claim.part is Part.LEAD:
                    self._lease = replace(self._lease, leads=False)
                elif holding.claim.part is Part.OWN:  # a process with the same number should keep the slots
                    self._lease = replace(self._lease, since=now)
        self.holdings = tuple(holding for holding in self.holdings if not holding.fence.closed)

    def _stand_ins(self, recent: Sequence[StoredLease]) -> list[Lease]:
        """Return a lease for each replica that has none, but whose work should be left to it."""
        first_start = min([self._started_at, *(each.since for each in self._live)])
        known = {each.replica for each in recent if not each.ended or each.inserted_at >= first_start}
        replicas = self._lease.replicas
        missing = set(range(replicas)) - known - {self._lease.replica}
        # During an upgrade, replicas from before leases are still working, and their replica 0 leads.
        if missing and self._may_be_upgrading:
            earlier = replicas_of_earlier_release(
                self._store, TRACKER, self._judged_at - _EARLIER_RELEASE_SEEN_FOR
            )
            self._may_be_upgrading = bool(earlier)
        else:
            earlier = set()
        # When all replicas start together, some are a little slower.
        is_starting = self._judged_at - first_start < self._lasts
        return [
            Lease(process=f"replica {n}", replica=n, replicas=replicas, leads=n == 0 and n in earlier)
            for n in (missing if is_starting else missing & earlier)
        ]

    def _wanted(self) -> list[Claim]:
        work = self._assigned
        of_slots = [Claim(Part.OWN, work.own), Claim(Part.TAKEN_OVER, work.taken_over)]
        return [claim for claim in of_slots if claim.slots] + [Claim(Part.LEAD)] * work.leads

    def _free_claims(self) -> list[Claim]:
        """Return the assigned work that no process holds, not even this one."""
        held = [holding.claim for holding in self.holdings]
        return [
            claim
            for claim in self._wanted()
            if not any(map(claim.overlaps, self._live))
            and not any(each.part is claim.part or each.slots.numbers & claim.slots.numbers for each in held)
        ]

    def _give_up_work(self) -> None:
        """Ask the jobs of work that is no longer assigned to stop. Forget the work once they have."""
        now, wanted = self._steady.now(), self._wanted()
        for holding in self.holdings:
            if holding.give_up_by is None and holding.claim not in wanted:
                holding.give_up_by = now + HANDOVER_LIMIT
            elif holding.give_up_by is not None and now >= holding.give_up_by:
                holding.fence.close()
        self.holdings = tuple(holding for holding in self.holdings if not holding.fence.closed)

    def _wait(self) -> int:
        """Return the time until the next renewal. It is short while work moves or a lease runs out."""
        soon = self._renew_every // _FASTER_IN_HANDOVER
        if not self._written == {holding.claim for holding in self.holdings} == set(self._wanted()):
            return soon
        expiries = (each.inserted_at + self._lasts - self._read_at for each in self._live)
        return max(soon, min([self._renew_every, *(each for each in expiries if each > 0)]))

    def _check_table(self) -> None:
        """Set a damaged part of the table aside. That is the leader's job, but without leases none leads."""
        if self._steady.now() >= self._check_table_at:
            self._check_table_at = self._steady.now() + _CHECK_TABLE_EVERY
            with suppress(StoreError):
                PartCheck(self._settings, self._store).check_table(leases.TABLE)
