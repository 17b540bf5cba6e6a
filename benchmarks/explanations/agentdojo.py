"""Explains each of AgentDojo's defences for GPT-4o against the same model with no defence.

An arm has 41 runs, too few for the cohort scan to open an incident. So the arm is named here, as an incident
would name it. The data set's own outcomes are sent as scores.
"""

import gzip
import json
import tempfile
from pathlib import Path

from fleetlens.replay.from_files import replay_files
from fleetlens_analytics.explanations.explain import what_bad_runs_share
from fleetlens_analytics.explanations.problem import with_metric
from fleetlens_core.conventions import events
from fleetlens_core.queries.summaries.bad_runs import Problem, count_strata
from fleetlens_core.settings import Settings
from testkit.datasets import DATA

_MODEL = "gpt-4o-2024-05-13"


def report() -> None:
    folder, settings = DATA / "runs" / "agentdojo", Settings()
    labels = {each["trace_id"]: each for each in map(json.loads, (folder / "labels.jsonl").open())}
    with gzip.open(folder / "traces.jsonl.gz") as lines:
        requests = [json.loads(line) for line in lines if _MODEL.encode() in line]
    by_arm: dict[str, list[str]] = {}
    for request in requests:
        spans = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
        root = next(span for span in spans if not span.get("parentSpanId"))
        label = labels[root["traceId"]]
        score = [
            {"key": events.EVALUATION_NAME, "value": {"stringValue": "success"}},
            {"key": events.EVALUATION_VALUE, "value": {"doubleValue": float(label["success"])}},
        ]
        event = {
            "name": events.EVALUATION_EVENT,
            "timeUnixNano": root["endTimeUnixNano"],
            "attributes": score,
        }
        root["events"] = [event]
        by_arm.setdefault(label["arm"].removeprefix(f"{_MODEL}/"), []).append(json.dumps(request) + "\n")
    for arm in sorted(by_arm.keys() - {"base"}):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "traces.jsonl")
            path.write_text("".join(by_arm["base"] + by_arm[arm]))
            with replay_files([path], settings) as store:
                problem = Problem(agents=(), onset=0, badness="", release={"agent_version": arm})
                problem, _ = with_metric(store, settings, problem, "score:success")
                strata = count_strata(store, problem, None)
                shared, _ = what_bad_runs_share(store, settings, problem, strata, [], {})
        print(f"{arm}: {shared.summary}")
        for cause in shared.causes:
            for each in (cause, *cause.goes_with):
                print(f"  {each.summary} {each.text or ''} {each.bad}, {each.healthy}, p={each.p_value}")
