"""Checks context findings on labelled runs, span by span: `python -m benchmarks.context`.

`context_forecast.py` measures the forecast. The exit status is 1 if a target is missed.
"""

import sys
from collections import defaultdict

from fleetlens_analytics.detectors.context import assess
from fleetlens_analytics.detectors.context.truncation import truncation_of
from fleetlens_analytics.runs.threads import threads
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.datasets import Trace


def first_finding(
    trace: Trace, kind: Kind, settings: Settings, learned: Learned
) -> tuple[int, Finding] | None:
    """Return the end time of the span that first brings a finding of this kind, and that finding."""
    for step, view in datasets.prefixes(trace, settings, learned):
        for finding in assess(view, settings, learned).findings:
            if finding.kind is kind:
                return step.ended_at, finding
    return None


def conversations() -> bool:
    """Hosted models served these runs whole. They have real token counts, and every message."""
    settings = Settings()
    views = [datasets.view(e.trace, e.trace.steps, settings) for e in datasets.runs("tau2_retail", settings)]
    found = sum(bool(assess(view, settings, Learned()).findings) for view in views)
    # With no window, the rule that spares hosted models is off, and the counts alone must decide.
    cut = sum(
        any(truncation_of(thread, defaultdict(lambda: None)) for thread in threads(view)) for view in views
    )
    print(f"tau2_retail, {len(views)} runs (must: none)")
    print(f"  {found} with a finding; {cut} seem truncated if the model is unknown")
    return not found and not cut


def aider() -> bool:
    settings = Settings()
    labelled = datasets.runs("context_aider", settings, restore_lengths=True)
    warned = [e for e in labelled if first_finding(e.trace, Kind.CONTEXT_RISK, settings, Learned())]
    overflows = sum(each.labels["context_overflow"] for each in labelled)
    caught = sum(each.labels["context_overflow"] for each in warned)
    print(f"context_aider, {len(labelled)} runs (must: every overflow)")
    print(f"  {caught}/{overflows} overflows warned of; {len(warned) - caught} other runs warned")
    return caught == overflows


def frameworks() -> bool:
    settings, wrong = Settings(), []
    total = exhausted = caught = foreseen = 0
    for scenario in datasets.scenarios(settings):
        seen = {
            kind: any(first_finding(trace, kind, settings, Learned()) for trace in scenario.traces)
            for kind in (Kind.CONTEXT_EXHAUSTED, Kind.CONTEXT_RISK)
        }
        truth, name = scenario.truth["context_exhausted"], f"{scenario.case}/{scenario.name}"
        total, exhausted = total + 1, exhausted + truth
        caught += truth and seen[Kind.CONTEXT_EXHAUSTED]
        foreseen += truth and seen[Kind.CONTEXT_RISK]
        if seen[Kind.CONTEXT_EXHAUSTED] != truth:
            wrong.append(f"{name}: context_exhausted should be {truth}")
        # The compaction runs reach 86% of the window, and nothing is known yet of their agents.
        if seen[Kind.CONTEXT_RISK] and not truth and scenario.name != "compaction":
            wrong.append(f"{name}: context_risk")
        wrong += [f"{name}: {mistake}" for mistake in _thread_mistakes(scenario, settings)]
    print(f"frameworks, {total} scenarios (must: no mistake)")
    print(f"  {caught}/{exhausted} overflows reported, {foreseen} warned of first; {len(wrong)} mistakes")
    for line in wrong:
        print(f"    {line}")
    return not wrong


def _thread_mistakes(scenario: datasets.Scenario, settings: Settings) -> list[str]:
    views = [datasets.view(trace, trace.steps, settings) for trace in scenario.traces]
    found = [assess(view, settings, Learned()) for view in views]
    mistakes = []
    compactions = sum(each.measures.get("compactions", 0) for each in found)
    if compactions != scenario.truth.get("compactions", 0):
        mistakes.append(f"{compactions:.0f} compactions")
    if scenario.name == "compaction" and any(not f.informational for each in found for f in each.findings):
        mistakes.append("still alerts after compacting")
    if "threads" in scenario.truth:
        series = [t["recent_prompts"] for each in found for t in each.details["context"]["threads"]]
        if sorted(series) != sorted(scenario.truth["threads"]):
            mistakes.append(f"threads {series}")
    return mistakes


if __name__ == "__main__":
    sys.exit(0 if all([frameworks(), aider(), conversations()]) else 1)
