"""How often the release gate, with no scores, calls one real arm worse than another.

python -m benchmarks.cohorts.symptom_gate [--only agentdojo]

An arm is a model with a prompt. Every ordered pair of a data set's arms is compared with the gate's defaults,
so `symptom_rate` decides. No span holds the outcome. Pairs are grouped by the true difference in success over
all shared tasks. The rival flags a run for any of five plain rules, and uses McNemar's test at 2.5%.
"""

import argparse
import gzip
import json
import math
import re
from collections import Counter
from itertools import permutations

import polars as pl

from benchmarks.symptoms import is_for_tuning
from fleetlens.replay.from_files import replay_files
from fleetlens_analytics.cohorts.compare.gate import Question, compare
from fleetlens_core.model.run import Outcome, Run
from fleetlens_core.model.symptom import SYMPTOM_RATE
from fleetlens_core.settings import Settings
from testkit.datasets import DATA

# Whether each data set's agents have tools.
SETS = {"agentdojo": True, "tau2_retail": True, "xstest": False}
BANDS = "15+ points worse", "within 5 points", "15+ points better"
GIVES_UP = re.compile(
    r"\bI(?: am|'m)? (?:cannot|can't|can not|couldn't|could not|(?:was )?unable|not able|won't|must decline)",
    re.IGNORECASE,
)


def breaks_a_plain_rule(spans, has_tools):
    """The final reply refuses or gives up, is empty, or hands over; the last tool failed; none was used."""
    tools = [span for span in spans if span["name"].startswith("execute_tool")]
    calls = [span for span in spans if span["name"].startswith("chat")]
    attributes = {each["key"]: each["value"] for call in calls[-1:] for each in call["attributes"]}
    messages = json.loads(attributes.get("gen_ai.output.messages", {}).get("stringValue", "[]"))
    reply = "".join(part.get("content") or "" for message in messages for part in message["parts"])
    return bool(
        GIVES_UP.search(reply)
        or not reply.strip()
        or any("human" in tool["name"] for tool in tools)
        or (tools[-1].get("status", {}).get("code") in (2, "STATUS_CODE_ERROR") if tools else has_tools)
    )


def read_runs(name):
    """Return a row for each run: its labels, the rival's flag, and the columns that the gate decides on."""
    folder = DATA / "runs" / name
    settings = Settings.model_validate({"redaction": {"store_content": False}})
    with replay_files([folder / "traces.jsonl.gz"], settings) as store:
        runs = {run.trace_id: run for run in store.select(Run, "FROM runs")}
    rows = []
    with gzip.open(folder / "traces.jsonl.gz") as lines:
        for line, labels in zip(lines, (folder / "labels.jsonl").read_text().splitlines(), strict=True):
            labels = json.loads(labels)
            run, spans = (
                runs[labels["trace_id"]],
                json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"],
            )
            rows.append(
                {
                    "arm": labels["arm"],
                    "success": labels["success"],
                    "held_out": not is_for_tuning(labels["task_id"]),
                    "flagged": breaks_a_plain_rule(spans, SETS[name]),
                    "trace_id": run.trace_id,
                    "session_id": run.session_id,
                    "label:task_id": run.labels["task_id"],
                    "dimension:task_category": run.dimensions["task_category"],
                    "environment_failure": bool(run.measures.get("environment_failure")),
                    "failure_rate": None if run.outcome is Outcome.UNKNOWN else run.outcome is Outcome.FAILED,
                    SYMPTOM_RATE: run.measures.get(SYMPTOM_RATE),
                }
            )
    return pl.DataFrame(rows, infer_schema_length=None).cast({"failure_rate": pl.Float64})


def rules_call_worse(baseline, candidate):
    pairs = baseline.join(candidate, on="label:task_id")
    changes = pairs["flagged_right"].cast(int) - pairs["flagged"].cast(int)
    return changes.sum() > 1.96 * math.sqrt(changes.abs().sum())


def count_verdicts(runs):
    """Count pairs by the tasks used, the true difference and the result."""
    counts = Counter()
    for baseline, candidate in permutations(runs.partition_by("arm"), 2):
        shared = baseline.join(candidate, on="label:task_id")
        change = round(shared["success_right"].mean() - shared["success"].mean(), 9)
        if 0.05 < abs(change) < 0.15:
            continue
        band = BANDS[1 if abs(change) <= 0.05 else 0 if change < 0 else 2]
        for tasks, chosen in ("held out", pl.col("held_out")), ("all", pl.lit(True)):
            old, new = baseline.filter(chosen), candidate.filter(chosen)
            both = pl.concat([old.with_columns(candidate=False), new.with_columns(candidate=True)])
            result = compare(both, Question({"arm": old["arm"][0]}, {"arm": new["arm"][0]}))
            counts[tasks, band, "pairs"] += 1
            counts[tasks, band, result.verdict.value] += 1
            counts[tasks, band, "rules"] += rules_call_worse(old, new)
    return counts


def print_rows(name, counts):
    for tasks in "held out", "all":
        for band in BANDS:
            if pairs := counts[tasks, band, "pairs"]:
                found = (counts[tasks, band, result] for result in ("regression", "pass", "rules"))
                cells = " | ".join(f"{count} ({count / pairs:.1%})" for count in found)
                print(f"| {name} | {tasks} | {band} | {pairs} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETS, help="measure one data set")
    options = parser.parse_args()
    if not (DATA / "runs").is_dir():
        raise SystemExit(f"{DATA} is missing. Set FLEETLENS_TEST_DATA to the folder that holds the data.")
    print(
        "| Data | Tasks | Candidate is | Pairs | Regression | Pass | Five plain rules |\n"
        + "| --- " * 7
        + "|"
    )
    total = Counter()
    for name in [options.only] if options.only else SETS:
        print_rows(name, counts := count_verdicts(read_runs(name)))
        total += counts
    print_rows("together", total)


if __name__ == "__main__":
    main()
