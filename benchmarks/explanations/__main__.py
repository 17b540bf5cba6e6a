"""Replays incidents with known causes through the whole pipeline, and checks each explanation's first cause.

    python -m benchmarks.explanations [--seed N] [--each N]    planted incidents of five kinds
    python -m benchmarks.explanations --cases FOLDER           your own
    python -m benchmarks.explanations --agentdojo              a recorded guardrail against its baseline

A case is a folder with `traces.jsonl` or `traces.jsonl.gz`, in OTLP JSON, and `expected.json`:

    {"kind": "tool error", "cause": {"kind": "error", "name": "get_order"}}

`kind` names a row of the report. `cause` holds fields that the first cause must have, or is a list of such
objects of which one must match, or is null if the traces show no cause. A case may have a `fleetlens.yaml`.
"""

import argparse
import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from benchmarks.explanations import agentdojo, planted
from fleetlens.replay.from_files import replay_files
from fleetlens_analytics.cohorts.metrics import SCORE
from fleetlens_analytics.explanations.explain import explain
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incidents
from fleetlens_core.settings import Settings

_COLUMNS = "Cases", "Incident opened", "True cause first", "Another cause first", "No cause claimed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--each", type=int, default=10, help="cases of each kind with a cause")
    parser.add_argument("--nothing", type=int, help="cases with no cause; the default is twice --each")
    parser.add_argument("--cases", type=Path)
    parser.add_argument("--agentdojo", action="store_true")
    options = parser.parse_args()
    if options.agentdojo:
        agentdojo.report()
    elif options.cases:
        if not (cases := sorted(each.parent for each in options.cases.glob("*/expected.json"))):
            parser.error(f"no folder in {options.cases} has an expected.json")
        _report(cases)
    else:
        nothing = 2 * options.each if options.nothing is None else options.nothing
        _report(
            _planted(options.seed, dict.fromkeys(planted.KINDS, options.each) | {planted.NOTHING: nothing})
        )


def _planted(seed: int, counts: dict[str, int]) -> Iterator[Path]:
    for kind, count in counts.items():
        for number in range(count):
            with tempfile.TemporaryDirectory() as directory:
                folder = Path(directory, f"{kind} {number}")
                planted.write_case(folder, kind, f"{seed} {kind} {number}")
                yield folder


def _report(cases: Iterable[Path]) -> None:
    rows: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for folder in cases:
        expected = json.loads((folder / "expected.json").read_text())
        wanted = expected["cause"] if isinstance(expected["cause"], list) else [expected["cause"]]
        columns, said = _check(folder, list(filter(None, wanted)))
        rows[expected["kind"]].update(["Cases", *columns])
        print(f"{folder.name}: {(columns or ['No incident'])[-1]}. {said}", flush=True)
    print(f"\n| Kind | {' | '.join(_COLUMNS)} |\n|{' --- |' * (len(_COLUMNS) + 1)}")
    for kind, row in rows.items():
        print(f"| {kind} | {' | '.join(str(row[column]) for column in _COLUMNS)} |")
    print(f"\n{time.process_time():.0f} s of CPU")


def _check(folder: Path, wanted: list[dict[str, str]]) -> tuple[list[str], str]:
    """Explain the incident about the score, which is the planted harm. Of several, the most severe and first.

    A change that comes with the fault may have an incident of its own, such as a dearer model.
    """
    config = folder / "fleetlens.yaml"
    settings = Settings.model_validate(yaml.safe_load(config.read_text()) if config.exists() else {})
    with replay_files(sorted(folder.glob("traces.jsonl*")), settings) as store:
        found = incidents.matching(store, incidents.IncidentFilter(), {}, limit=100)
        # The file's end looks like a stop in traffic.
        found = [each for each in found if each.kind not in (Kind.NO_TRAFFIC, Kind.NO_SCORES)]
        if not found:
            return [], ""
        scored = [each for each in found if each.metric.startswith(SCORE)]
        incident = max(scored or found, key=lambda each: (each.severity.rank, -each.opened_at))
        started = time.perf_counter()
        explanation = explain(store, settings, incident)
        said = f"[{incident.title}; {time.perf_counter() - started:.1f} s] {explanation.summary}"
    if not (explanation.shared and explanation.shared.causes):
        return ["Incident opened", "No cause claimed"], said
    first = explanation.shared.causes[0].model_dump()
    is_true = any(all(first[name] == value for name, value in each.items()) for each in wanted)
    return ["Incident opened", "True cause first" if is_true else "Another cause first"], said


if __name__ == "__main__":
    main()
