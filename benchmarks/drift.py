"""False alarms and detections of drift: `python -m benchmarks.drift [RELEASES]`.

It calls the job's two steps, `with_control` and `what_moved`, at the sizes at which the job would.
"""

import itertools
import json
import sys
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.drift.behaviour import what_moved
from fleetlens_analytics.cohorts.drift.control import with_control
from fleetlens_analytics.detectors.drift import behaviour
from fleetlens_core.settings import Settings
from testkit import datasets

SETTINGS = Settings.model_validate({"redaction": {"store_content": False}})
EARLIER_RUNS = 600
LOOKS = [round(30 * 1.25**n) for n in range(16)]
CASES = {
    "no change": {},
    "no change, but hard tasks go from 20% to 70%": {"hard": 0.7},
    "replies 50% longer": {"reply": 1.5},
    "replies a third shorter": {"reply": 2 / 3},
    "50% more tool calls": {"calls": 1.5},
    "one tool goes from 20% to 45% of calls": {"search": 0.45},
    "finish reason length goes from 2% to 15%": {"cut": 0.15},
}


def row(at: int, version: str, category: str, facts: dict[str, Any], **columns: Any) -> dict[str, Any]:
    return {
        "trace_id": str(at),
        "session_id": "",
        "task_id": "",
        "root_name": "",
        "started_at": at,
        "dimension_names": ["agent_version", "task_category"],
        "dimension_values": [version, category],
        "behaviour": json.dumps(facts),
    } | columns


def simulate(rng, count, start, version, hard=0.2, reply=1.0, calls=1.0, search=0.2, cut=0.02):
    """A session has three runs on average. They share its kind of task, its effort and its wordiness."""
    rows = []
    while len(rows) < count:
        is_hard, effort, wordiness = rng.random() < hard, *rng.lognormal(0, 0.5, 2)
        session = f"{version}-{len(rows)}"
        for _ in range(rng.geometric(1 / 3)):
            made = int(rng.poisson(calls * effort * (5 if is_hard else 2)))
            searches = int(rng.binomial(made, search))
            facts = {
                "tools": {name: n for name, n in (("search", searches), ("read", made - searches)) if n},
                "reply_chars": int(reply * wordiness * rng.lognormal(6 + is_hard, 0.5)),
                "finish_reason": "length" if rng.random() < cut else "stop",
            }
            columns = {"session_id": session, "model_count": made + 1.0, "tool_count": float(made)}
            rows.append(row(start + len(rows), version, str(is_hard), facts, **columns))
    return rows[:count]


def drifts(runs: pl.DataFrame, onset: int) -> bool:
    comparison = with_control(runs, "agent_version", "new", onset, SETTINGS.cohorts)
    return bool(comparison and what_moved(comparison.runs))


def simulated(releases: int) -> None:
    for number, (name, change) in enumerate(CASES.items()):
        rng, found = np.random.default_rng(number), []
        tries = releases if name.startswith("no change") else max(releases // 10, 1)
        for _ in range(tries):
            old = simulate(rng, EARLIER_RUNS, 0, "old")
            runs = pl.DataFrame(old + simulate(rng, LOOKS[-1], EARLIER_RUNS, "new", **change))
            found += itertools.islice((n for n in LOOKS if drifts(runs[: len(old) + n], len(old))), 1)
        after = f", after a median of {np.median(found):.0f} runs" if found else ""
        print(f"{name}: {len(found)} of {tries}{after}", flush=True)


def recorded() -> None:
    """Treat each arm of agentdojo as a release that replaces each other arm."""
    arms, successes = defaultdict(list), defaultdict(list)
    for each in datasets.runs("agentdojo", SETTINGS):
        view = datasets.view(each.trace, each.trace.steps, SETTINGS)
        run = view.run
        columns = {"task_id": each.labels["task_id"], "model_count": float(run.llm_calls)}
        columns["tool_count"] = None if run.tool_calls is None else float(run.tool_calls)
        arms[each.labels["arm"]].append((run.dimensions.get("task_category", ""), behaviour(view), columns))
        successes[each.labels["arm"]].append(each.labels["success"])
    fired, pairs = Counter(), Counter()
    for old, new in itertools.permutations(arms, 2):
        gain = np.mean(successes[new]) - np.mean(successes[old])
        group = "15+ points worse" if gain <= -0.15 else "15+ points better" if gain >= 0.15 else "between"
        runs = [("old", *each) for each in arms[old]] + [("new", *each) for each in arms[new]]
        frame = pl.DataFrame([row(at, *each[:3], **each[3]) for at, each in enumerate(runs)])
        pairs[group] += 1
        fired[group] += drifts(frame, len(arms[old]))
    for group in sorted(pairs):
        print(f"agentdojo, {group}: {fired[group]} of {pairs[group]}", flush=True)


if __name__ == "__main__":
    simulated(int(sys.argv[1]) if sys.argv[1:] else 200)
    if (datasets.DATA / "runs" / "agentdojo").exists():
        recorded()
