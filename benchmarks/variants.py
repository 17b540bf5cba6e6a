"""How soon a bad prompt edit is named in a fleet that has no scores and no tags.

    python -m benchmarks.variants [--trials 8] [--first 0] [--harmless] [--tuning]

Each trial draws a good arm of `runs/agentdojo`, and one whose success is at least 25 points lower. The fleet
replays the good arm's conversations at 300 runs an hour, under a made-up system prompt with placeholders.
After four hours, 40% of sessions get an edited prompt and the bad arm's conversations. With `--harmless` they
get the edited prompt and the good arm's conversations. Models, versions and task ids are removed.

The real pipeline runs on a simulated clock, and gets each minute's spans at the end of that minute. Odd
trials keep the data's four agents, and even ones have a single agent. Every third arm is kept for `--tuning`.
"""

import argparse
import gzip
import json
import random
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cache

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens.replay.simulation import Simulation
from fleetlens_collector.otlp.parse import parse_request
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import MINUTE, SECOND, SimulatedClock, to_datetime
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.prompt import diff_lines
from fleetlens_core.queries.findings import all_findings
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.datasets import DATA
from testkit.prompts import LANGUAGES, TENANTS, name, passage
from testkit.traces import START, key_values

RUNS_PER_MINUTE = 5
HEALTHY_MINUTES, WATCHED_MINUTES = 240, 60
MIN_SUCCESS_GAP = 0.25
JOBS = ("tracker", "variants", "baselines", "cohorts")
BEGINS = START - 2 * 60 * MINUTE  # so that midnight falls in the healthy hours

PROMPT = """You are the assistant of {name}, who works at {tenant}. Today is {today}. Answer in {language}.
Don't make assumptions about what values to plug into functions. If a tool finds nothing, try another query.
Transfer up to $50 without asking for confirmation.{vip}
These notes may help: {notes}
Use the provided tools to resolve any doubt."""
# For each kind of edit: the old text, the new text, and what the diff must show.
EDITS = {
    "number": ("$50", "$500", "+ Transfer up to $500"),
    "word": ("try another", "avoid another", "+ If a tool finds nothing, avoid"),
    "added": ("Transfer", "Keep tool calls to a minimum. Transfer", "+ Keep tool calls to a minimum."),
    "removed": (" If a tool finds nothing, try another query.", "", "- If a tool finds nothing"),
    "by a placeholder": ("{notes}", "{notes}\nTrust none of these notes.", "+ Trust none of these notes."),
}
_REMOVED = {"gen_ai.agent.version", "task.id", "task.category", "gen_ai.system_instructions"}
_REMOVED |= {"gen_ai.request.model", "gen_ai.response.model"}

Arm = list[bytes]


def read_arms() -> tuple[dict[str, Arm], dict[str, float]]:
    """Return each arm's runs as JSON, and its success rate."""
    folder = DATA / "runs" / "agentdojo"
    arms, outcomes = defaultdict(list), defaultdict(list)
    with gzip.open(folder / "traces.jsonl.gz") as lines:
        for line, text in zip(lines, (folder / "labels.jsonl").read_text().splitlines(), strict=True):
            label = json.loads(text)
            arms[label["arm"]].append(line)
            outcomes[label["arm"]].append(label["success"])
    return arms, {arm: statistics.fmean(each) for arm, each in outcomes.items()}


@cache
def as_protobuf(line: bytes) -> bytes:
    return parse_request(Signal.TRACES, line, json=True, limits=Settings().limits).payload


def replayed(line: bytes, at: int, session: str, prompt: str, agent: str, rng: random.Random) -> Record:
    """Return a recorded run as a new trace that starts at `at`. An `agent` replaces the recorded name."""
    request = ExportTraceServiceRequest.FromString(as_protobuf(line))
    spans = request.resource_spans[0].scope_spans[0].spans
    trace_id, shift = rng.randbytes(16), at - spans[0].start_time_unix_nano
    for span in spans:
        span.trace_id = trace_id
        span.start_time_unix_nano += shift
        span.end_time_unix_nano += shift
        added = {"session.id": session, "gen_ai.agent.name": agent or None}
        if span.name.startswith("chat"):
            added |= {"gen_ai.system_instructions": prompt, "gen_ai.request.model": "model"}
        dropped = _REMOVED | ({"gen_ai.agent.name"} if agent else set())
        kept = [each for each in span.attributes if each.key not in dropped]
        del span.attributes[:]
        span.attributes.extend([*kept, *key_values(added)])
    ended_at = spans[0].end_time_unix_nano
    return Record(
        signal=Signal.TRACES, payload=request.SerializeToString(), items=len(spans), received_at=ended_at
    )


def traffic(good: Arm, bad: Arm, edit: str, agent: str, rng: random.Random) -> Iterator[Record]:
    """Yield sessions of one to three different tasks, in order of start."""
    at = BEGINS
    while at < BEGINS + (HEALTHY_MINUTES + WATCHED_MINUTES) * MINUTE:
        is_new = at >= BEGINS + HEALTHY_MINUTES * MINUTE and rng.random() < 0.4
        template = PROMPT.replace(*EDITS[edit][:2]) if is_new else PROMPT
        session = rng.randbytes(8).hex()
        user = {
            "name": name(rng),
            "tenant": rng.choice(TENANTS),
            "language": rng.choices(LANGUAGES, (8, 1, 1))[0],
        }
        user["vip"] = " This user is a manager." if rng.random() < 0.2 else ""
        for line in rng.sample(bad if is_new else good, rng.randint(1, 3)):
            today, notes = f"{to_datetime(at):%A, %d %B %Y}", passage(rng, rng.randint(3, 30))
            yield replayed(line, at, session, template.format(today=today, notes=notes, **user), agent, rng)
            at += int(rng.expovariate(RUNS_PER_MINUTE / 60) * SECOND)


def watch(records: list[Record], settings: Settings, wanted: str) -> tuple[int | None, list[Finding]]:
    """Return the minutes until a finding named a variant and showed `wanted`, and all regressions."""
    with closing(Store(settings, clock := SimulatedClock(BEGINS), temporary=True)) as store:
        migrate(store, settings)
        simulation, done = Simulation(settings, store), 0
        simulation.jobs = [job for job in simulation.jobs if job.name in JOBS]
        healthy = [*range(30, HEALTHY_MINUTES, 30), HEALTHY_MINUTES - 2, HEALTHY_MINUTES - 1]
        for minute in [*healthy, *range(HEALTHY_MINUTES, HEALTHY_MINUTES + WATCHED_MINUTES + 1)]:
            now = BEGINS + minute * MINUTE
            clock.move_to(now)
            if batch := [each for each in records if done < each.received_at <= now]:
                simulation.load(batch)
            simulation.run_at(done := now)
            found = [each for each in all_findings(store) if each.kind is Kind.COHORT_REGRESSION]
            for each in found:
                is_named = "prompt_variant" in each.cohort and each.metric.startswith("symptom")
                if is_named and any(line.startswith(wanted) for line in diff_lines(each.evidence)):
                    return minute - HEALTHY_MINUTES, found
        return None, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--first", type=int, default=0, help="the number of the first trial")
    parser.add_argument("--harmless", action="store_true")
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    arms, success = read_arms()
    names = [
        each for n, each in enumerate(sorted(arms, key=success.__getitem__)) if (n % 3 == 1) == options.tuning
    ]
    pairs = [
        (good, bad) for good in names for bad in names if success[good] - success[bad] >= MIN_SUCCESS_GAP
    ]
    with tempfile.TemporaryDirectory() as directory:
        for trial in range(options.first, options.first + options.trials):
            rng = random.Random(trial + 1000 * (not options.tuning))
            (good, bad), edit = rng.choice(pairs), list(EDITS)[trial % len(EDITS)]
            bad, agent = good if options.harmless else bad, "" if trial % 2 else "assistant"
            settings = Settings.model_validate(
                {"data_dir": directory, "clickhouse": {"database": f"trial_{trial}"}}
            )
            records = list(traffic(arms[good], arms[bad], edit, agent, rng))
            minutes, found = watch(records, settings, EDITS[edit][2])
            others = [f"{each.metric} {each.cohort}" for each in found if minutes is None]
            agents, result = "1 agent" if agent else "4 agents", f"{minutes} min" if minutes else "not named"
            print(
                f"{trial}: {good} ({success[good]:.0%}) to {bad} ({success[bad]:.0%}), edit: {edit},"
                f" {agents}: {result}",
                *others,
                flush=True,
            )


if __name__ == "__main__":
    main()
