"""Compares loop detection with simple rules, on recorded runs: `python -m benchmarks.loops`.

Each run is assessed after every span. It counts as flagged if it ever had a finding, even a suspicion that
was later withdrawn.
"""

import argparse
import gzip
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec

from fleetlens_analytics.detectors.loops import assess
from fleetlens_analytics.detectors.loops.session_job import SessionRun, Sessions
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.loop import SESSION_ROUND, SessionRound
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.datasets import Trace

SETTINGS = Settings()

Row = tuple[str, str, str, str, bool]
"""The data set, the measure, Fleetlens's result, the simple rules' results, and whether the target is met."""


def first_flag(run: Trace) -> tuple[Finding, RunView] | None:
    for _, view in datasets.prefixes(run, SETTINGS):
        if findings := assess(view, SETTINGS, Learned()).findings:
            return findings[0], view
    return None


def ever_confirmed(run: Trace) -> bool:
    assessments = (assess(view, SETTINGS, Learned()) for _, view in datasets.prefixes(run, SETTINGS))
    return any(finding.confidence == "high" for each in assessments for finding in each.findings)


def tools_of(run: Trace) -> list[Step]:
    return datasets.view(run, run.steps, SETTINGS).tools


def labelled(name: str) -> list[tuple[dict, Trace]]:
    runs = datasets.runs(name, SETTINGS)
    return [(run.labels, run.trace) for run in runs]


def call(tool: Step) -> tuple[str, int]:
    return tool.tool, tool.content.arguments.fingerprint


def same_call_three_times(run: Trace) -> bool:
    return max(Counter(map(call, tools_of(run))).values(), default=0) >= 3


def openhands_rules(run: Trace) -> bool:
    """Match four equal calls with equal results, three equal failing calls, or an ABABAB pattern."""
    tools = tools_of(run)
    results = [tool.content.result for tool in tools]
    pairs = [(call(tool), result and result.fingerprint) for tool, result in zip(tools, results, strict=True)]
    failing = [result is not None and Mark.ERROR in result.marks for result in results]
    return any(
        pairs[at : at + 4] == [pairs[at]] * 4
        or ([action for action, _ in pairs[at : at + 3]] == [pairs[at][0]] * 3 and all(failing[at : at + 3]))
        or pairs[at : at + 6] == pairs[at : at + 2] * 3
        for at in range(len(pairs) - 2)
    )


def share(part: int, whole: int) -> str:
    return f"{part}/{whole} ({part / whole:.0%})" if whole else "0/0"


def frameworks() -> Iterator[Row]:
    tallies: dict[str, list[bool]] = defaultdict(list)
    rounds: list[int] = []
    for scenario in datasets.scenarios(SETTINGS):
        truth = scenario.truth
        flags = [flag for run in scenario.traces if (flag := first_flag(run))]
        blind = truth["case"] in datasets.CASES_WITHOUT_CONTENT
        group = "silent" if not truth["loop"] else "blind" if blind else "caught"
        flagged = bool(flags)
        if group == "caught":  # it must be flagged before the root arrives, and stay one finding
            whole = (datasets.view(run, run.steps, SETTINGS) for run in scenario.traces)
            findings = sum(len(assess(view, SETTINGS, Learned()).findings) for view in whole)
            flagged = findings == 1 and any(not view.run.has_root for _, view in flags)
        tallies[group].append(flagged)
        if flagged != truth["loop"] and group != "blind":
            print(f"wrong: {truth['case']}/{truth['scenario']}", file=sys.stderr)
        if group == "caught" and truth["scenario"] in ("loop", "cycle"):
            rounds += [finding.loop_rounds for finding, _ in flags]
    caught, silent, blind = (tallies[group] for group in ("caught", "silent", "blind"))
    yield "frameworks", "loops flagged while open", share(sum(caught), len(caught)), "", all(caught)
    yield "frameworks", "other scenarios flagged", share(sum(silent), len(silent)), "", not any(silent)
    yield "frameworks", "latest round at which a tool loop is flagged", str(max(rounds)), "", max(rounds) <= 6
    yield "frameworks", "loops without content flagged (no target)", share(sum(blind), len(blind)), "", True


def loops_repair() -> Iterator[Row]:
    runs = [(label["loop"], run) for label, run in labelled("loops_repair") if label["loop"] is not None]
    loops = sum(loop for loop, _ in runs)

    def count(rule: Callable[[Trace], object]) -> tuple[int, int]:
        flagged = [loop for loop, run in runs if rule(run)]
        return sum(flagged), len(flagged)

    (right, flagged), (their_right, their_flagged) = count(first_flag), count(openhands_rules)
    theirs = "OpenHands' rules: "
    yield (
        "loops_repair",
        "recall",
        share(right, loops),
        theirs + share(their_right, loops),
        right >= 0.8 * loops,
    )
    yield (
        "loops_repair",
        "precision of suspicions (no target)",
        share(right, flagged),
        theirs + share(their_right, their_flagged),
        True,
    )
    right, confirmed = count(ever_confirmed)
    yield (
        "loops_repair",
        "precision of confirmed loops",
        share(right, confirmed),
        "",
        right >= 0.9 * confirmed,
    )


def context_miniswe() -> Iterator[Row]:
    runs = [run for label, run in labelled("context_miniswe") if label["success"]]
    flagged, three_times, theirs = (
        sum(bool(rule(run)) for run in runs) for rule in (first_flag, same_call_three_times, openhands_rules)
    )
    baselines = f"same call three times: {share(three_times, len(runs))}"
    baselines += f"; OpenHands' rules: {share(theirs, len(runs))}"
    yield (
        "context_miniswe",
        "resolved runs flagged",
        share(flagged, len(runs)),
        baselines,
        flagged <= 0.01 * len(runs),
    )


def reflexion() -> Iterator[Row]:
    """A futile run must be flagged before its last trial begins. A solved run must never be flagged."""
    runs = labelled("reflexion")
    for futile, measure in (
        (True, "futile runs flagged before their last trial"),
        (False, "late-solved runs flagged"),
    ):
        ours = failed_three_times = repeated = total = 0
        for label, run in runs:
            if label["futile"] is not futile:
                continue
            ends = label["trial_end_unix_nano"]
            flag = first_flag(run)
            trials: list[tuple[object, ...]] = [() for _ in ends]
            for tool in tools_of(run):
                trials[bisect_left(ends, tool.ended_at)] += (call(tool),)
            total += 1
            ours += flag is not None and (flag[1].run.ended_at <= ends[-2] or not futile)
            failed_three_times += len(ends) > 3
            repeated += len(set(trials[:-1])) < len(trials) - 1
        baselines = f"three failed trials: {share(failed_three_times, total)}"
        baselines += f"; a repeated trial: {share(repeated, total)}"
        yield (
            "reflexion",
            measure,
            share(ours, total),
            baselines,
            ours >= 0.9 * total if futile else round(ours / total, 2) <= 0.1,
        )


def case_grades(path: Path) -> tuple[set[str], set[str]]:
    """Return the confidences that a case's findings ever had, and those that they had while it was open.

    A case with several traces is one session, which is open until its last trace ends.
    """
    sent = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    traces = sorted(datasets.read(sent.splitlines(), SETTINGS), key=lambda trace: trace.steps[0].started_at)
    sessions = Sessions(SETTINGS.loops)
    ever, while_open = set(), set()
    for trace in traces:
        for _, view in datasets.prefixes(trace, SETTINGS):
            assessment, run = assess(view, SETTINGS, Learned()), view.run
            if own := assessment.details.get(SESSION_ROUND):
                names = run.trace_id, run.service, run.dimensions.get("tenant", ""), run.session_id
                sessions.add(
                    SessionRun(*names, run.started_at, run.ended_at, msgspec.convert(own, SessionRound))
                )
                view.notes = [note for note in sessions.unsent.values() if note.trace_id == run.trace_id]
                assessment = assess(view, SETTINGS, Learned())
            grades = {finding.confidence.value for finding in assessment.findings}
            ever |= grades
            while_open |= grades if trace is not traces[-1] or not run.has_root else set()
    return ever, while_open


def cases(folder: Path = datasets.DATA / "stuck") -> Iterator[Row]:
    """Each file is one case, as JSON Lines. Those named `bad_*` are stuck, and those named `ok_*` are not."""
    stuck = {path.name: case_grades(path)[1] for path in sorted(folder.glob("bad_*"))}
    working = {path.name: case_grades(path)[0] for path in sorted(folder.glob("ok_*"))}
    wrong = [name for name, grades in stuck.items() if not grades]
    wrong += [name for name, grades in working.items() if "high" in grades]
    print(*(f"wrong: {name}" for name in wrong), sep="\n", end="\n" * bool(wrong), file=sys.stderr)
    for measure, group, counts, least, most in (
        ("stuck runs found while open", stuck, bool, 0.85, 1),
        ("stuck runs confirmed while open (no target)", stuck, lambda grades: "high" in grades, 0, 1),
        ("working runs ever confirmed", working, lambda grades: "high" in grades, 0, 0.03),
        ("working runs ever suspected (no target)", working, bool, 0, 1),
    ):
        count = sum(map(counts, group.values()))
        yield folder.name, measure, share(count, len(group)), "", least <= count / len(group) <= most


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, help="score only this folder of bad_* and ok_* files")
    folder = parser.parse_args().cases
    if folder and not (any(folder.glob("bad_*")) and any(folder.glob("ok_*"))):
        parser.error(f"{folder} needs both bad_* and ok_* files")
    print("| Data | Measure | Fleetlens | Baselines |\n| --- | --- | --- | --- |")
    missed = 0
    for rows in (
        [partial(cases, folder)] if folder else (cases, frameworks, loops_repair, context_miniswe, reflexion)
    ):
        for data, measure, ours, baselines, met in rows():
            print(f"| `{data}` | {measure} | {ours}{'' if met else ' MISSED'} | {baselines} |", flush=True)
            missed += not met
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
