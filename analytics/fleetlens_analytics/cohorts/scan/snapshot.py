"""One metric's runs as they were known at one time, and which of them existing findings already explain."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property

import msgspec
import numpy as np

from fleetlens_analytics.cohorts.frames import max_session_runs
from fleetlens_analytics.cohorts.metrics import Metric
from fleetlens_analytics.cohorts.releases import is_release_dimension
from fleetlens_analytics.cohorts.scan.cohort_index import dense_ranks
from fleetlens_analytics.cohorts.scan.history import ABSENT, AGENT, History, members
from fleetlens_analytics.cohorts.scan.prompt_variants import ROLES, adds_nothing, count_releases
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import SECOND, from_datetime, rfc3339
from fleetlens_core.model.finding import Finding, FindingStatus
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.prompt import PROMPT_VARIANT
from fleetlens_core.settings.analytics import CohortSettings

WORSE = 1
BETTER = -1

# If two dimensions select the same runs, a finding names the one that is listed first. Others come last.
_PREFERRED_DIMENSIONS = (
    *("agent", "prompt_version", "model", "agent_version", "checkpoint", "service_version", "commit"),
    *("response_model", "provider", "prompt_name", PROMPT_VARIANT),
    *("service", "region", "node", "tenant", "task_category"),
)


class Resolution(StrEnum):
    RECOVERED = "recovered"
    ROLLED_BACK = "rolled_back"
    ACCEPTED = "accepted"
    GRADER_CHANGED = "grader_changed"


@dataclass(eq=False)
class TrackedFinding:
    """The latest version of one of the scan's findings.

    It has no state besides the finding, so it can be restored from the `findings` table.
    """

    finding: Finding

    @property
    def direction(self) -> int:
        return BETTER if self.finding.kind is Kind.SUSPICIOUS_IMPROVEMENT else WORSE

    @property
    def onset(self) -> int:
        return self.finding.onset or 0

    @property
    def active(self) -> bool:
        return self.finding.status is FindingStatus.ACTIVE

    @property
    def accepted(self) -> bool:
        return self.finding.accepted

    def members(self, history: History, codes: Ints) -> Mask:
        """Return the runs that are in the finding's cohort, whenever they started."""
        return members(codes, history.encode_cohort(self.finding.cohort))

    def covers(self, history: History, codes: Ints, started: Ints) -> Mask:
        """Return the runs of the cohort that started between the onset and the end of the change."""
        covered = self.members(history, codes) & (started >= self.onset)
        if ended_at := self.finding.evidence.get("ended_at"):
            covered &= started <= from_datetime(datetime.fromisoformat(ended_at))
        return covered

    def resolve(self, resolution: Resolution, ended_at: int, now: int) -> None:
        ending = {"resolution": resolution.value, "ended_at": rfc3339(ended_at), "resolved_at": rfc3339(now)}
        self.finding = msgspec.structs.replace(
            self.finding, status=FindingStatus.RESOLVED, evidence=self.finding.evidence | ending
        )


class Snapshot:
    """The runs whose value for one metric was known at `now`, sorted by start time."""

    def __init__(
        self,
        history: History,
        metric: Metric,
        settings: CohortSettings,
        now: int,
        findings: Iterable[TrackedFinding],
        settling_times: Floats | None = None,
    ) -> None:
        """`settling_times` gives seconds for each agent. Runs that are younger than that are left out."""
        self.history, self.metric, self.now = history, metric, now
        self.min_effect = metric.least_effect(settings)
        """The smallest change in badness that is worth a finding."""
        self.is_judged = metric.name in history.judged_metrics
        """True if only a steered sample of the runs has a value. Its mix says nothing about traffic."""
        column = history.metrics[metric.name]
        delays = column.delays
        if settling_times is not None:
            delays = np.maximum(delays, settling_times.take(history.codes[:, AGENT], mode="clip"))
        rows = np.flatnonzero(~np.isnan(column.values) & (delays <= (now - history.started) / SECOND + 0.01))
        self.rows: Ints = rows[np.argsort(history.started[rows], kind="stable")]
        """Each run's row in the history."""
        self.started: Ints = history.started[self.rows]
        self.codes: Ints = np.asfortranarray(history.codes.take(self.rows, axis=0))  # it is read by column
        self.values: Floats = column.values[self.rows].astype(np.float64)
        self.delays: Floats = column.delays[self.rows]
        names = history.dimensions
        findings = list(findings)
        self.tag_columns = [
            column
            for column, name in enumerate(names)
            if is_release_dimension(name, settings) and name not in (PROMPT_VARIANT, "node")
        ]
        """The release dimensions that the user's spans state."""
        self.variant_column = names.index(PROMPT_VARIANT) if PROMPT_VARIANT in names else None
        unused = self._unused_columns(findings)
        self.columns = sorted(set(range(len(names))) - unused, key=lambda c: (_preference(names[c]), c))
        """The columns of `codes` that predict a run, in the order in which a finding prefers to name them."""
        self.release_columns = [c for c in self.columns if is_release_dimension(names[c], settings)]
        self.abnormal: Mask = np.zeros(len(self), bool)
        """Runs that no predictor may learn from.

        They are the runs in a finding. For an accepted finding, they are instead its cohort's earlier runs.
        """
        self.accepted: Mask = np.zeros(len(self), bool)
        """Runs in a finding whose level an operator has accepted as normal."""
        self._covered: list[tuple[TrackedFinding, Mask]] = []
        for tracked in findings:
            covered = tracked.covers(history, self.codes, self.started)
            self._covered.append((tracked, covered))
            if tracked.accepted:
                self.accepted |= covered
                self.abnormal |= tracked.members(history, self.codes) & (self.started < tracked.onset)
            else:
                self.abnormal |= covered
        in_any_finding = np.any([self.accepted, *(covered for _, covered in self._covered)], axis=0)
        self._before_accepted = self.abnormal & ~in_any_finding

    def __len__(self) -> int:
        return len(self.rows)

    def _unused_columns(self, findings: list[TrackedFinding]) -> set[int]:
        """Leave the variants out if they say nothing new. The scan then works exactly as without them."""
        names, column = self.history.dimensions, self.variant_column
        roles = {names.index(ROLES)} if ROLES in names else set()
        if column is None:
            return roles
        named = any(each.active and PROMPT_VARIANT in each.finding.cohort for each in findings)
        if not named and adds_nothing(self.codes, column, self.tag_columns):
            return {column, *roles}
        # Known roles with no variant mean that an optional prompt has two versions in use.
        without_variant = self.codes[self.codes[:, column] == ABSENT]
        return {each for each in roles if (without_variant[:, each] == ABSENT).all()}

    def release_values(self) -> int:
        """Return how many releases the runs show."""
        names = self.history.dimensions
        return count_releases(
            {names[c]: int(np.count_nonzero(np.bincount(self.codes[:, c]))) for c in self.release_columns}
        )

    @cached_property
    def sessions(self) -> Ints:
        """Each run's session number. If a session is implausibly large, each of its runs gets its own."""
        index = dense_ranks(self.history.sessions[self.rows])
        sizes = np.bincount(index)
        too_large = sizes[index] > max_session_runs(len(self))
        return np.where(too_large, len(sizes) + np.arange(len(self)), index)

    def testable(self, direction: int, for_finding: TrackedFinding | None = None) -> Mask:
        """Return the runs that may be used as evidence for a new finding, or for `for_finding`.

        A run counts towards only one finding. The exception is that a run in an improvement can still count
        towards a regression, so that an improvement cannot hide one.
        """
        used: Mask = self.accepted | self._before_accepted
        for tracked, covered in self._covered:
            if tracked is not for_finding and tracked.direction >= direction:
                used |= covered
        return ~used


def _preference(dimension: str) -> int:
    listed = dimension in _PREFERRED_DIMENSIONS
    return _PREFERRED_DIMENSIONS.index(dimension) if listed else len(_PREFERRED_DIMENSIONS)
