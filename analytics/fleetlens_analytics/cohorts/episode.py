"""A change in one metric of one cohort, from its onset until it ends."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

import msgspec

from fleetlens_analytics.cohorts.history import History, members
from fleetlens_analytics.statistics import Ints, Mask
from fleetlens_core.clock import from_datetime, rfc3339
from fleetlens_core.model.finding import Finding, FindingStatus
from fleetlens_core.model.kinds import Kind


class Resolution(StrEnum):
    RECOVERED = "recovered"
    ROLLED_BACK = "rolled_back"
    ACCEPTED = "accepted"


@dataclass(eq=False)
class Episode:
    """All that lasts of it is in its finding, so the findings are the scan's durable state."""

    finding: Finding

    @property
    def sign(self) -> int:
        return -1 if self.finding.kind is Kind.SUSPICIOUS_IMPROVEMENT else 1

    @property
    def onset(self) -> int:
        return self.finding.onset or 0

    @property
    def active(self) -> bool:
        return self.finding.status is FindingStatus.ACTIVE

    @property
    def accepted(self) -> bool:
        return self.finding.evidence.get("resolution") == Resolution.ACCEPTED

    def members(self, history: History, codes: Ints) -> Mask:
        return members(codes, history.cohort(self.finding.cohort))

    def covers(self, history: History, codes: Ints, started: Ints) -> Mask:
        covered = self.members(history, codes) & (started >= self.onset)
        if ended := self.finding.evidence.get("ended_at"):
            covered &= started <= from_datetime(datetime.fromisoformat(ended))
        return covered

    def resolve(self, resolution: Resolution, ended: int, now: int) -> None:
        ending = {"resolution": resolution.value, "ended_at": rfc3339(ended), "resolved_at": rfc3339(now)}
        self.finding = msgspec.structs.replace(
            self.finding, status=FindingStatus.RESOLVED, evidence=self.finding.evidence | ending
        )
