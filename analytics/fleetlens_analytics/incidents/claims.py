"""What incidents are made from: findings, and stops in traffic, in one shape."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import xxhash

from fleetlens_analytics.incidents.effects import effect_size
from fleetlens_core.clock import HOUR, plausible
from fleetlens_core.model.finding import Confidence, Finding
from fleetlens_core.model.incident import Member
from fleetlens_core.model.kinds import Kind

MOST_EXAMPLES = 5

# Longer than a run waits for its root, so older evidence is a backfill or a replay.
# The tracker has already moved the findings of a sender with a wrong clock onto ours.
_LATE = HOUR
# With these a message stays inside every destination's limits.
_LONGEST_NAME = 200
_LONGEST_SUMMARY = 1000


def stable_id(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:32]


def cause_of(kind: Kind, subject: str, cohort: Mapping[str, str]) -> str:
    """The metric is left out: one bad rollout moves several."""
    return stable_id(kind, subject, cohort)


@dataclass(kw_only=True)
class Claim:
    kind: Kind
    member: Member
    agent: str
    service: str = ""
    subject: str = ""
    standing: bool = False

    @property
    def cause(self) -> str:
        return cause_of(self.kind, self.subject, self.member.cohort)

    @property
    def provisional(self) -> bool:
        return bool(self.service) and self.agent == self.service


def from_finding(finding: Finding, now: int) -> Claim:
    standing = bool(finding.cohort or finding.metric) and not finding.trace_id
    dimensions = {
        name: value[:_LONGEST_NAME] for name, value in (finding.dimensions | finding.cohort).items()
    }
    agent = dimensions.get("agent", "")
    # A cohort's runs have all closed, so its agent is never a stand-in.
    service = "" if standing else dimensions.get("service", "")
    detected_at = min(finding.detected_at, now) if plausible(finding.detected_at, now) else now
    onset = finding.onset if finding.onset and plausible(finding.onset, now) else detected_at
    member = Member(
        incident_id="",
        finding_id=finding.id,
        trace_id=finding.trace_id,
        span_id=finding.span_id,
        session=xxhash.xxh3_64_intdigest((finding.session_id or finding.trace_id or finding.id).encode()),
        agent="" if agent == service else agent,
        environment=dimensions.get("environment", ""),
        cohort={name: dimensions[name] for name in finding.cohort},
        metric=finding.metric[:_LONGEST_NAME],
        summary=finding.summary[:_LONGEST_SUMMARY],
        status=finding.status,
        accepted=finding.evidence.get("resolution") == "accepted",
        sure=finding.confidence is Confidence.HIGH,
        informational=finding.informational,
        late=not standing and now - detected_at > _LATE,
        wasted_usd=finding.wasted_usd,
        effect=finding.effect,
        size=effect_size(finding.metric, finding.effect or 0),
        session_share=finding.session_share,
        examples=finding.examples[:MOST_EXAMPLES],
        onset=min(onset, detected_at),
        detected_at=detected_at,
        joined_at=now,
        seen_at=now,
        version=finding.version,
    )
    return Claim(
        kind=Kind(finding.kind),
        member=member,
        agent=agent,
        service=service,
        subject=""
        if finding.subject in (finding.metric, *finding.cohort.values())
        else finding.subject[:_LONGEST_NAME],
        standing=standing,
    )
