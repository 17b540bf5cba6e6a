"""Decides whether to keep one trace.

Each reason to keep a trace gives it a chance (a probability), and each trace has one fixed random value. The
trace is kept if that value passes the threshold of the best chance that it has ever had. Its weight is one
divided by that chance. So a kept trace is never dropped later, and weights stay unbiased however often a
verdict is revised. The exception is a pin that is withdrawn: the trace is then decided as if it had none.

As in OpenTelemetry, a chance is written as a rejection threshold: lower is better, and 0 always keeps.

For example, a trace has a chance of 5% from the baseline rate, and is dropped. Then a failing score arrives
and gives it a chance of 50%. If the same random value passes this threshold, it is kept with a weight of 2.
"""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from fleetlens_analytics.sampling.reasons import Caps, SeenValues, reasons_to_keep
from fleetlens_analytics.sampling.rules import Attributes, first_matching_rule
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.verdict import Reason, Verdict
from fleetlens_core.settings.sampling import SamplingSettings
from fleetlens_core.tracestate import NEVER, chance_of, randomness, sent_threshold, threshold_for

# During a rollout two samplers run at once, and both may write a verdict for the same trace. The row with the
# highest `version` wins, so the bits of a version are laid out to make the right verdict win:
#
#     bit 63       the trace is kept, or was kept by a pin that has been withdrawn
#     bit 62       the verdict is final (set only by an earlier release)
#     bit 61       the trace is kept (set only by an earlier release)
#     bit 60       the verdict is final
#     bits 0-59    how many times the verdict has been revised, counted from 1
#
# So a keep beats a drop, even a final one. Between two keeps or two drops, a final verdict wins, and then the
# later revision. A keep from this release beats every row from an earlier release. A final drop from this
# release loses to an earlier release's row if that is kept or final.
FINAL_RANK = 1 << 60
_KEPT_RANK = 1 << 63
_PRIORITY = {reason: position for position, reason in enumerate(Reason)}


class _Chance(NamedTuple):
    threshold: int
    reason: Reason
    rule: str = ""


class Decider:
    """Turns summaries into verdicts. It does no I/O, and remembers only the counts behind the caps."""

    def __init__(
        self, settings: SamplingSettings, learned: Learned, seen_values: SeenValues, share: float = 1
    ) -> None:
        """`share` is the fraction of the fleet's traces that this decider sees."""
        self.settings = settings
        self._learned = learned
        self._seen_values = seen_values
        self._caps = Caps(share)

    def decide(
        self,
        run: Run,
        earlier: Verdict | None,
        requested: Collection[Reason],
        attributes: Attributes,
        *,
        unpinned: bool = False,
    ) -> Verdict | None:
        """Return the trace's new verdict, or None if there is nothing to write.

        `requested` holds the reasons that come from pins and findings.
        """
        verdict = earlier
        if not (earlier and earlier.final):
            if unpinned and earlier and earlier.reason is Reason.PINNED:
                verdict = self._apply_chance(run, _Chance(NEVER, Reason.BASELINE))
            chance = self._best_chance(run, verdict, requested, attributes)
            candidate = self._apply_chance(run, chance) if chance else None
            if candidate and (verdict is None or _is_better(candidate, verdict)):
                verdict = candidate
        if verdict is None:
            return None
        closed = run.state is not State.OPEN
        verdict = replace(verdict, closed=closed, spans=run.spans, run_version=run.version)
        # An unchanged keep is written again, to make the forwarder look for new spans. A span can reach
        # `hot_spans` long after its step was counted in the summary.
        if verdict == earlier and not verdict.kept:
            return None
        revisions = earlier.version % FINAL_RANK if earlier else 0
        ever_kept = verdict.kept or (earlier is not None and earlier.version >= _KEPT_RANK)
        verdict.version = verdict.final * FINAL_RANK + ever_kept * _KEPT_RANK + revisions + 1
        return verdict

    def _best_chance(
        self, run: Run, earlier: Verdict | None, requested: Collection[Reason], attributes: Attributes
    ) -> _Chance | None:
        """A pin comes first, then the user's rules, then the built-in reasons and `baseline_rate`."""
        if Reason.PINNED in requested:
            return _Chance(0, Reason.PINNED)
        closed = run.state is not State.OPEN
        if rule := first_matching_rule(self.settings.rules, run, attributes):
            rate = rule.rate if rule.action == "keep" else 0.0
            return _Chance(threshold_for(rate), Reason.RULE, rule.name) if closed else None

        reasons = {*requested}
        if closed:
            reasons.update(reasons_to_keep(run, self._learned.get(NORMS, run.agent, Norm)))
            if earlier is None and run.is_run and self._seen_values.add(run, self.settings.first_runs):
                reasons.add(Reason.NEW_VALUE)
        best = _Chance(threshold_for(self.settings.baseline_rate), Reason.BASELINE) if closed else None
        if earlier and earlier.threshold == 0:
            return None
        # If several reasons give the same chance, the verdict names the one that is first in the enum.
        for reason in sorted(reasons - {earlier.reason} if earlier else reasons, key=_PRIORITY.__getitem__):
            threshold = threshold_for(self._caps.chance(reason, run, self.settings.cap_per_minute))
            if threshold == 0:
                return _Chance(0, reason)
            if best is None or threshold < best.threshold:
                best = _Chance(threshold, reason)
        return best

    def _apply_chance(self, run: Run, chance: _Chance) -> Verdict:
        """Compare the trace's random value with the threshold, allowing for any upstream sampler."""
        random_value = randomness(run.trace_id, run.trace_state)
        upstream = sent_threshold(run.trace_state) or 0
        # An upstream sampler that followed its own threshold would not have sent a trace below it.
        upstream_is_consistent = random_value >= upstream
        upstream = upstream if upstream_is_consistent else 0
        by_session = self.settings.by_session and bool(run.session_id) and chance.threshold > 0
        if by_session:
            threshold = chance.threshold
            kept = int.from_bytes(hashlib.sha256(run.session_id.encode()).digest()[:7]) >= threshold
            overall_chance = chance_of(threshold) * chance_of(upstream)
        else:
            threshold = max(chance.threshold, upstream)
            kept = random_value >= threshold
            overall_chance = chance_of(threshold)
        return Verdict(
            trace_id=run.trace_id,
            first_seen=run.first_seen,
            kept=kept,
            reason=chance.reason,
            rule=chance.rule,
            threshold=threshold,
            weight=1 / overall_chance if kept else 0.0,
            consistent=upstream_is_consistent and not by_session,
        )


def _is_better(candidate: Verdict, earlier: Verdict) -> bool:
    if candidate.kept != earlier.kept:
        return candidate.kept
    return candidate.threshold < earlier.threshold
