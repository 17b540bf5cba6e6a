"""Reads the labelled data sets through the real decoder and conventions, and replays them span by span."""

import gzip
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from fleetlens_analytics.runs.assemble import assemble
from fleetlens_analytics.runs.view import RunView
from fleetlens_collector.decoding import decode_spans
from fleetlens_collector.normalising import Normaliser
from fleetlens_collector.otlp.parse import parse_request
from fleetlens_collector.record import Record, Signal
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings

DATA = Path(os.environ.get("FLEETLENS_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")

CASES_WITHOUT_CONTENT = ("anthropic_sdk", "google_adk", "openai_otel_v2")
"""The frameworks whose recorded spans have no tool arguments or results, so a loop looks like paging."""

_RECEIVED_AT = 4_102_444_800 * 10**9  # the year 2100, so that no span seems to be from the future
_CUT = re.compile(r"\.\.\.\[cut chars=(\d+) sha256=[0-9a-f]{16}\]$")


@dataclass(frozen=True)
class Trace:
    id: str
    steps: list[Step]
    """In order of end, which is the order in which an SDK exports them."""
    scores: list[Score]


@dataclass(frozen=True)
class Labelled:
    trace: Trace
    labels: dict[str, Any]


@dataclass(frozen=True)
class Scenario:
    case: str
    name: str
    traces: list[Trace]
    truth: dict[str, Any]


def runs(name: str, settings: Settings, *, restore_lengths: bool = False) -> list[Labelled]:
    """Read a data set under `runs/`. `restore_lengths` pads each truncated tool result to its real length."""
    found = folder("runs", name)
    labels = [json.loads(line) for line in (found / "labels.jsonl").read_text().splitlines()]
    with gzip.open(found / "traces.jsonl.gz") as lines:
        bodies = (_restored(line) if restore_lengths else line for line in lines)
        traces = {trace.id: trace for trace in read(bodies, settings)}
    return [Labelled(traces[each["trace_id"]], each) for each in labels]


def scenarios(settings: Settings) -> Iterator[Scenario]:
    """Yield every scenario of every framework under `frameworks/`."""
    for truth in sorted(folder("frameworks").glob("*/*/truth.json")):
        bodies = [path.read_bytes() for path in sorted(truth.parent.glob("[0-9]*"))]
        case, name = truth.parts[-3:-1]
        yield Scenario(case, name, read(bodies, settings), json.loads(truth.read_text()))


def read(bodies: Iterable[bytes], settings: Settings) -> list[Trace]:
    """Return the traces in OTLP export requests, which may be protobuf or JSON."""
    normaliser = Normaliser(settings)
    steps: dict[str, list[Step]] = defaultdict(list)
    scores: dict[str, list[Score]] = defaultdict(list)
    records = []
    for body in bodies:
        parsed = parse_request(Signal.TRACES, body, json=body.startswith(b"{"), limits=settings.limits)
        records.append(
            Record(signal=Signal.TRACES, payload=parsed.payload, items=parsed.items, received_at=_RECEIVED_AT)
        )
    for start in range(0, len(records), 50):
        normalised = normaliser.spans(decode_spans(records[start : start + 50]))
        for step in as_steps(normalised.steps):
            steps[step.trace_id].append(step)
        for score in normalised.scores:
            scores[score.trace_id].append(score)
    return [
        Trace(trace_id, sorted(own, key=lambda step: (step.ended_at, -step.started_at)), scores[trace_id])
        for trace_id, own in steps.items()
    ]


def view(trace: Trace, steps: Sequence[Step], settings: Settings, learned: Learned | None = None) -> RunView:
    """Assemble an open run from some of a trace's steps, with the scores that those spans carry."""
    seen = {step.span_id for step in steps}
    scores = [score for score in trace.scores if score.span_id in seen]
    return assemble(trace.id, steps, scores, [], settings, learned or Learned())


def prefixes(
    trace: Trace, settings: Settings, learned: Learned | None = None
) -> Iterator[tuple[Step, RunView]]:
    """Yield each step in order of end time, with the run as it is after that step."""
    for count, step in enumerate(trace.steps, 1):
        yield step, view(trace, trace.steps[:count], settings, learned)


def folder(*parts: str) -> Path:
    path = DATA.joinpath(*parts)
    if not path.is_dir():
        raise SystemExit(f"{path} is missing. Set FLEETLENS_TEST_DATA to the folder that holds the data.")
    return path


def as_steps(table: pa.Table) -> list[Step]:
    """Convert the collector's table of steps to `Step` objects."""
    rows = table.to_pylist(maps_as_pydicts="strict")
    rows = [{**row, "batch_id": "", "content": json.loads(row["content"] or "null")} for row in rows]
    return msgspec.convert([[row[name] for name in Step.__struct_fields__] for row in rows], list[Step])


def _restored(line: bytes) -> bytes:
    request = json.loads(line)
    for resource in request["resourceSpans"]:
        for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
            for attribute in span.get("attributes", ()):
                text = attribute["value"].get("stringValue", "")
                if attribute["key"] == "gen_ai.tool.call.result" and (cut := _CUT.search(text)):
                    attribute["value"]["stringValue"] = text.ljust(int(cut[1]), ".")
    return json.dumps(request).encode()
