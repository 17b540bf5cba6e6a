"""Compares loop detection with simple rules, on recorded runs: `python -m benchmarks.loops`.

Each run is assessed after every span. It counts as flagged if it ever had a finding, even one that was later
withdrawn.
"""

import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from fleetlens_analytics.detectors.loops import assess
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.learned import Learned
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
    precise = right >= 0.9 * flagged
    yield (
        "loops_repair",
        "precision",
        share(right, flagged),
        theirs + share(their_right, their_flagged),
        precise,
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
        flagged <= 0.02 * len(runs),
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
            ours >= 0.85 * total if futile else ours <= 0.15 * total,
        )


def main() -> int:
    print("| Data | Measure | Fleetlens | Baselines |\n| --- | --- | --- | --- |")
    missed = 0
    for rows in (frameworks, loops_repair, context_miniswe, reflexion):
        for data, measure, ours, baselines, met in rows():
            print(f"| `{data}` | {measure} | {ours}{'' if met else ' MISSED'} | {baselines} |", flush=True)
            missed += not met
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
