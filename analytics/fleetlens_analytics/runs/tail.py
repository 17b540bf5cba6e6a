"""Brings the summary of a long open run up to date from its latest steps alone.

To assemble a whole run for each update would cost the square of its length. So only its *tail* is assembled,
twice: the last steps that the summary already covers, and then those together with the new ones. The
difference between the two results is what the new steps add. Every figure still comes from `assemble.py`.

This only extends counts. If the new steps bring anything else, such as another tool, owner or finding, the
whole run is assembled. A run is always assembled whole when it closes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fleetlens_analytics.runs.environment_cost import ENVIRONMENT_COST
from fleetlens_analytics.runs.trace import Trace
from fleetlens_core.conventions.vocabulary import STOP_SPAN
from fleetlens_core.model.certainty import Doubt
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.owners import NOT_YET
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import Step
from fleetlens_core.model.stop import STOPPED

_MIN_TAIL = 32  # steps: enough for the forecast of a context window, and to confirm a short loop
_MIN_COVERED = 4  # steps: a tool's request, its span and its result may be in three different ones
_MAX_SHARE = 0.75  # if the two assemblies would cost more than this share of the run, it is assembled whole

_SUMS = (
    *("spans", "orphans", "llm_calls", "failed_llm_calls", "tool_calls", "cost_usd"),
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
)
_SETS = ("tools", "errors", "services", "doubts", "dimensions", "labels", "measures", "details")


class Tail(NamedTuple):
    summary: Run
    covered: list[Step]
    """The last steps that the summary covers. They include every one that a new step overlaps in time."""
    new: list[Step]

    @property
    def cost(self) -> int:
        """The steps in the two assemblies."""
        return 2 * len(self.covered) + len(self.new)


@dataclass(frozen=True)
class Extension:
    """What a detector is shown, so that it can update its own details in `run`."""

    run: Run
    """The summary, with its counts already extended."""
    previous: Run
    """The summary as it was last written."""
    before: Run
    after: Run
    """The assessed summaries of the tail alone, without and with the new steps."""
    steps_since_whole: int
    may_lag: bool
    """True if the tracker is busy, and the run has grown little since it was last assembled whole. What the
    tail cannot update should then wait. Otherwise it is a reason to assemble the whole run."""


def steps_in_tail(trace: Trace) -> int:
    """Return roughly how many steps the next revision assembles, if it need not be of the whole run."""
    new = len(trace.spans) - trace.revised_spans
    cost = new + 2 * max(_MIN_COVERED, _MIN_TAIL - new)
    is_possible = new > 0 and not (trace.released_steps or trace.logs)
    return cost if is_possible and cost <= _MAX_SHARE * len(trace.spans) else trace.size


def tail_of(trace: Trace) -> Tail | None:
    """Return None if the whole run must be assembled, or if that costs little more.

    Call this only if `steps_in_tail` is less than the trace's size.
    """
    summary = trace.summary
    if summary is None or summary.has_root or STOPPED in summary.measures:
        return None
    new = trace.spans_between(trace.revised_spans, len(trace.spans))
    first = min(
        trace.first_span_to_end_after(min(step.started_at for step in new)),
        trace.revised_spans - max(_MIN_COVERED, _MIN_TAIL - len(new)),
    )
    if len(new) + 2 * (trace.revised_spans - first) > _MAX_SHARE * len(trace.spans):
        return None
    if any(step.name == STOP_SPAN for step in new):
        return None
    covered = trace.spans_between(first, trace.revised_spans)
    parents_outside = {step.parent_span_id for step in new} - {step.span_id for step in covered + new}
    return None if any(each in trace.spans for each in parents_outside) else Tail(summary, covered, new)


def has_same_identity(run: Run, tail: Run) -> bool:
    """Return False if the tail may change a dimension, as when most of its calls go to another model."""
    return tail.dimensions.items() <= run.dimensions.items()


def has_same_findings(run: Run, before: Mapping[str, Finding], after: Mapping[str, Finding]) -> bool:
    """Return True if the new steps change the standing of no finding in the tail, and `run` has them all."""
    standings = [{(i, f.confidence, f.informational) for i, f in each.items()} for each in (before, after)]
    return standings[0] == standings[1] and all(each.kind in run.finding_kinds for each in after.values())


def extend_counts(run: Run, before: Run, after: Run) -> bool:
    """Add to `run` what `after` has over `before`. Return False, and spoil `run`, if that is not enough."""
    if not _only_counts_differ(run, after):
        return False
    for name in _SUMS:
        so_far, earlier, now = getattr(run, name), getattr(before, name), getattr(after, name)
        if so_far is not None and (now is not None or earlier is None):
            setattr(run, name, so_far + (now or 0) - (earlier or 0))
        elif now != earlier and not (name == "cost_usd" and Doubt.NO_PRICE in run.doubts):
            return False
    run.ended_at = max(run.ended_at, after.ended_at)
    if after.peak_context_tokens is not None:
        run.peak_context_tokens = max(run.peak_context_tokens or 0, after.peak_context_tokens)
    for name, value in after.measures.items():
        if name == ENVIRONMENT_COST:
            run.measures[name] += value - before.measures.get(name, 0)
        else:  # the others are peaks, latest times, or 1 if something ever happened
            run.measures[name] = max(run.measures[name], value)
    return True


def _only_counts_differ(run: Run, tail: Run) -> bool:
    owners = {name: set(values) for name, values in run.owners.items() if name != NOT_YET}
    return (
        not tail.has_root
        and (tail.is_run, tail.outcome, tail.failure) == (run.is_run, run.outcome, run.failure)
        and all(set(getattr(tail, name)) <= set(getattr(run, name)) for name in _SETS)
        and bool(run.session_id or not tail.session_id)
        and bool(run.user_id or not tail.user_id)
        and owners.keys() == tail.owners.keys()
        and all(owners[name].issuperset(values) for name, values in tail.owners.items())
    )
