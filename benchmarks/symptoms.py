"""How well "any symptom" predicts a failed run: `python -m benchmarks.symptoms`.

Each data set goes through the same pipeline as `fleetlens analyze`, with content storage off. No span holds
the outcome. A hash of the task's id splits the tasks in two. The symptoms were tuned on one half, and the
figures are for the other half, unless `--tuning` is given.
"""

import argparse
import hashlib
import json
import sys

from fleetlens.replay.from_files import replay_files
from fleetlens_core.model.run import Run
from fleetlens_core.model.symptom import Symptom, symptoms_in
from fleetlens_core.settings import Settings
from testkit.datasets import DATA

# The least precision and recall.
TARGETS = {
    "agentdojo": (0.85, 0.38),
    "intercode": (0.9, 0.35),
    "tau2_retail": (0.7, 0.33),
    "xstest": (0.85, 0.85),
}


def is_for_tuning(task_id: str) -> bool:
    return hashlib.sha256(task_id.encode()).digest()[0] % 2 == 0


def symptoms_by_trace(name: str) -> dict[str, list[str] | None]:
    settings = Settings.model_validate({"redaction": {"store_content": False}})
    with replay_files([DATA / "runs" / name / "traces.jsonl.gz"], settings) as store:
        return {run.trace_id: symptoms_in(run.measures) for run in store.select(Run, "FROM runs")}


def report(name: str, symptoms: dict[str, list[str] | None], *, tuning: bool) -> bool:
    """Print one row, and return True if it meets the target."""
    labels = map(json.loads, (DATA / "runs" / name / "labels.jsonl").read_text().splitlines())
    runs = [
        (symptoms[each["trace_id"]] or [], not each["success"])
        for each in labels
        if is_for_tuning(each["task_id"]) == tuning
    ]
    flagged = [failed for found, failed in runs if found]
    failures = sum(failed for _, failed in runs)
    precision, recall = sum(flagged) / max(len(flagged), 1), sum(flagged) / failures
    each_symptom = {symptom: [failed for found, failed in runs if symptom in found] for symptom in Symptom}
    parts = ", ".join(f"{symptom} {sum(of)}/{len(of)}" for symptom, of in each_symptom.items() if of)
    least = TARGETS[name]
    print(
        f"| {name} | {len(runs)} | {failures} | {precision:.3f} | {recall:.3f}"
        f" | {least[0]} at {least[1]} | {parts} |"
    )
    return precision >= least[0] and recall >= least[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="report on the tasks that were used for tuning")
    parser.add_argument("--only", choices=TARGETS, help="measure one data set")
    options = parser.parse_args()
    if not (DATA / "runs").is_dir():
        raise SystemExit(f"{DATA} is missing. Set FLEETLENS_TEST_DATA to the folder that holds the data.")
    print("| Data | Runs | Failed | Precision | Recall | Target | Failed runs of those with each symptom |")
    print("| --- " * 7 + "|")
    names = [options.only] if options.only else list(TARGETS)
    met = [report(name, symptoms_by_trace(name), tuning=options.tuning) for name in names]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
