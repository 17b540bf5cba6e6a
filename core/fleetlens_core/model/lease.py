"""Leases: how analytics replicas tell each other that they are alive, and which work they hold."""

from fleetlens_core.model import Row
from fleetlens_core.model.slots import Slots


class Lease(Row, kw_only=True):
    """What one analytics process last said about itself. It writes a new version every few seconds."""

    process: str
    """A random id, because two processes may have the same replica number during a rollout."""
    replica: int
    replicas: int
    since: int = 0
    """When the process started, or came back to find its work taken over. It is by the store's clock."""
    can_lead: bool = True
    """False if it lacks a secret that the leader's jobs need."""
    can_hold_slots: bool = True
    """False if it lacks a secret that the jobs of slots need."""
    stuck: bool = False
    """True if one of its jobs is dead or stuck, so that another replica should do the work."""
    slots: list[int] = []
    leads: bool = False
    claims: int = 0
    """How often it has claimed work. With the next two fields, this shows a takeover even after the work was
    given up again."""
    ever_slots: list[int] = []
    ever_led: bool = False
    ended: bool = False
    """True after a clean shutdown."""
    version: int = 0

    @property
    def held(self) -> Slots:
        return Slots(self.slots)


class StoredLease(Lease, kw_only=True):
    inserted_at: int
