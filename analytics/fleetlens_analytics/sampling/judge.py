"""From a summary to a verdict.

Each reason gives a trace a chance, and the trace has one random number. It is kept if that number
meets the best chance that it has ever had, and its weight is one over that chance. So a keep is
final, and weights are unbiased however often a verdict is revised.
"""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from fleetlens_analytics.sampling.caps import Caps
from fleetlens_analytics.sampling.novelty import Novelty
from fleetlens_analytics.sampling.reasons import reasons
from fleetlens_analytics.sampling.rules import Attributes, first_match
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.verdict import Reason, Verdict
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings.sampling import SamplingSettings
from fleetlens_core.tracestate import chance_of, randomness, sent_threshold, threshold_for

# Two samplers overlap in a rollout, and the row with the highest version wins. Any keep outranks any drop,
# and among keeps or among drops a final one wins. Stored rows may use bit 61 for a keep and bit 62 for a
# final verdict, so a keep ranks above both of those bits, and a final drop below both.
FINAL_RANK = 1 << 60
_KEPT_RANK = 1 << 63
_ORDER = {reason: place for place, reason in enumerate(Reason)}


class _Chance(NamedTuple):
    threshold: int
    reason: Reason
    rule: str = ""


class Judge:
    def __init__(self, settings: SamplingSettings, learned: Learned, novelty: Novelty) -> None:
        self.settings = settings
        self._learned = learned
        self._novelty = novelty
        self._caps = Caps()

    def judge(
        self, run: Run, earlier: Verdict | None, asked: Collection[Reason], attributes: Attributes
    ) -> Verdict | None:
        """The new verdict, or None if there is no news. `asked` are reasons from pins and findings."""
        closed = run.state is not State.OPEN
        verdict = earlier
        if not (earlier and earlier.final):
            chance = self._best_chance(run, earlier, asked, attributes)
            drawn = self._draw(run, chance) if chance else None
            if drawn and (earlier is None or _improves(drawn, earlier)):
                verdict = drawn
        if verdict is None:
            return None
        verdict = replace(verdict, closed=closed, spans=run.spans, run_version=run.version)
        # A keep is repeated for the forwarder: a span may reach `hot_spans` long after its step was counted.
        if verdict == earlier and not verdict.kept:
            return None
        revisions = earlier.version % FINAL_RANK if earlier else 0
        verdict.version = verdict.final * FINAL_RANK + verdict.kept * _KEPT_RANK + revisions + 1
        return verdict

    def _best_chance(
        self, run: Run, earlier: Verdict | None, asked: Collection[Reason], attributes: Attributes
    ) -> _Chance | None:
        if Reason.PINNED in asked:
            return _Chance(0, Reason.PINNED)
        closed = run.state is not State.OPEN
        if rule := first_match(self.settings.rules, run, attributes):
            rate = rule.rate if rule.action == "keep" else 0.0
            return _Chance(threshold_for(rate), Reason.RULE, rule.name) if closed else None

        found = {*asked}
        if closed:
            found.update(reasons(run, self._learned.get(NORMS, run.agent, Norm)))
            if earlier is None and run.is_run and self._novelty.count(run, self.settings.first_runs):
                found.add(Reason.NEW_VALUE)
        best = _Chance(threshold_for(self.settings.baseline_rate), Reason.BASELINE) if closed else None
        if earlier and earlier.threshold == 0:
            return None
        # In the enum's order, so that the most telling of equally good reasons names the verdict.
        for reason in sorted(found - {earlier.reason} if earlier else found, key=_ORDER.__getitem__):
            threshold = threshold_for(self._caps.chance(reason, run, self.settings.cap_per_minute))
            if threshold == 0:
                return _Chance(0, reason)
            if best is None or threshold < best.threshold:
                best = _Chance(threshold, reason)
        return best

    def _draw(self, run: Run, chance: _Chance) -> Verdict:
        own = randomness(run.trace_id, run.trace_state)
        upstream = sent_threshold(run.trace_state) or 0
        honest = own >= upstream  # otherwise the earlier sampler did not follow its own threshold
        upstream = upstream if honest else 0
        by_session = self.settings.by_session and bool(run.session_id) and chance.threshold > 0
        if by_session:
            threshold = chance.threshold
            kept = int.from_bytes(hashlib.sha256(run.session_id.encode()).digest()[:7]) >= threshold
            overall = chance_of(threshold) * chance_of(upstream)
        else:
            threshold = max(chance.threshold, upstream)
            kept = own >= threshold
            overall = chance_of(threshold)
        return Verdict(
            trace_id=run.trace_id,
            first_seen=run.first_seen,
            kept=kept,
            reason=chance.reason,
            rule=chance.rule,
            threshold=threshold,
            weight=1 / overall if kept else 0.0,
            consistent=honest and not by_session,
        )


def _improves(drawn: Verdict, earlier: Verdict) -> bool:
    if drawn.kept != earlier.kept:
        return drawn.kept
    return drawn.threshold < earlier.threshold
