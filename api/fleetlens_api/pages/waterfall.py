"""A trace's spans in tree order, and the part of them that one page shows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from fleetlens_api.models import Finding
from fleetlens_api.services.traces import trace_tree
from fleetlens_core.clock import SECOND, plausible
from fleetlens_core.model.step import ErrorClass, Step, StepKind
from fleetlens_core.queries.spans import both_tables
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

PAGE = 300
"""Rows at once: enough for most runs, and few enough to draw quickly."""

_LONGEST_NAME = 200
_STATUS_ERROR = 2
_OVERVIEW_SLOTS = 200
_THINNEST = 0.5  # percent of the axis, about a pixel


@dataclass(slots=True)
class Row:
    span_id: str
    name: str
    started_at: int
    ended_at: int
    """Both are 0 where the sender's times cannot be believed."""
    failed: bool = False
    missing: bool = False
    """It stands for a parent that has not arrived."""
    depth: int = 0
    kind: str = StepKind.OTHER
    tokens: int | None = None
    has_content: bool = False
    looping: bool = False
    round: str = ""
    """Set on the first step of each of a loop's rounds."""
    findings: list[str] = field(default_factory=list)
    left: float = 0
    width: float = 0

    @property
    def seconds(self) -> float | None:
        return (self.ended_at - self.started_at) / SECOND if self.started_at and not self.missing else None

    def matches(self, text: str, only: str) -> bool:
        wanted = {"": True, "failed": self.failed, "flagged": self.looping or bool(self.findings)}
        return wanted.get(only, self.kind == only) and text.lower() in f"{self.name.lower()} {self.span_id}"


def read_rows(
    store: Store, settings: Settings, trace_id: str, steps: Mapping[str, Step], offsets: Sequence[int]
) -> list[Row]:
    """Made from the spans, which outlast their steps. Their content is not read.

    `offsets` are those of the wrong clocks in the trace. Its bars are then placed as the summary has them.
    """
    columns = "span_id, parent_span_id, name, start_time, end_time, status_code"
    spans = store.rows(
        f"SELECT span_id, parent_span_id, leftUTF8(name, {_LONGEST_NAME}), start_time, end_time, status_code"
        f" FROM {both_tables(columns, 'trace_id = {id:String}')} ORDER BY end_time",
        {"id": trace_id},
        settings.queries.limits(),
    )
    _, tree = trace_tree(store, settings, trace_id)
    now = store.clock.now()
    children: dict[str, dict[str, Row]] = defaultdict(dict)
    absent: dict[str, list[Row]] = defaultdict(list)
    latest = {span[0]: span for span in spans}
    for span_id, parent, name, start, end, status in latest.values():
        step = steps.get(span_id)
        if offsets and step and start:
            start, end = step.started_at, step.ended_at
        elif offsets and start and not plausible(start, now):
            start, end = start - offsets[0], end - offsets[0]
        believed = plausible(start, now) and plausible(end, now)
        row = Row(span_id, name, *((start, max(start, end)) if believed else (0, 0)))
        row.failed = status == _STATUS_ERROR
        if step:
            row.kind, row.tokens = step.kind, step.input_tokens if step.kind is StepKind.LLM else None
            row.has_content = step.content is not None
            row.failed = step.error not in (ErrorClass.NONE, ErrorClass.CONTROL_FLOW)
        # The tree is read later, so it may know of a parent that arrived in between.
        if span_id in tree.orphans or (span_id in tree.parents and parent not in latest):
            absent[parent].append(row)
        else:
            children[tree.parents.get(span_id, "")][span_id] = row
    for parent, orphans in absent.items():
        key = f"missing-{parent}"
        start = min((row.started_at for row in orphans if row.started_at), default=0)
        children[""][key] = Row(key, parent, start, max(row.ended_at for row in orphans), missing=True)
        children[key] = {row.span_id: row for row in orphans}
    return list(_in_tree_order(children))


def _in_tree_order(children: Mapping[str, Mapping[str, Row]]) -> Iterator[Row]:
    """Without recursion, since a chain of parents can be as long as the trace."""

    def under(parent: str) -> list[Row]:
        siblings = children.get(parent, {}).values()
        return sorted(siblings, key=lambda row: (row.started_at, row.span_id), reverse=True)

    waiting = under("")
    while waiting:
        row = waiting.pop()
        yield row
        for child in under(row.span_id):
            child.depth = row.depth + 1
            waiting.append(child)


def place(rows: Sequence[Row], *, whole: bool) -> float:
    """Set the bars, and give the seconds that their axis covers.

    Part of a trace is scaled to its spans that have no children, since a parent may last the whole run.
    """
    leaves = [row for row, after in pairwise(rows) if after.depth <= row.depth] + list(rows[-1:])
    timed = [row for row in (rows if whole else leaves) if row.started_at]
    start = min((row.started_at for row in timed), default=0)
    length = max((row.ended_at for row in timed), default=0) - start
    for row in (row for row in rows if row.started_at):
        left, right = (
            min(max(100 * (at - start) / (length or 1), 0), 100) for at in (row.started_at, row.ended_at)
        )
        row.width = max(_THINNEST, round(right - left, 2))
        row.left = round(min(left, 100 - row.width), 2)
    return length / SECOND


def mark(rows: Sequence[Row], findings: Sequence[Finding]) -> None:
    """Note each finding on the step that it names, and a loop's rounds on theirs."""
    by_id = {row.span_id: row for row in rows}
    for finding in findings:
        if finding.span_id in by_id:
            by_id[finding.span_id].findings.append(finding.kind)
        total = finding.evidence.get("rounds")
        rounds = finding.evidence.get("round_span_ids", []) if total else []
        # Of a long loop, the evidence lists the first and the latest rounds in equal numbers.
        unlisted = (total or 0) - len(rounds)
        for index, span_ids in enumerate(rounds):
            members = [by_id[span_id] for span_id in span_ids if span_id in by_id]
            for row in members:
                row.looping = True
            if members:
                members[0].round = f"round {index + 1 + (unlisted if index >= len(rounds) / 2 else 0):,}"


def overview(rows: Sequence[Row]) -> list[tuple[int, str]]:
    """Equal stretches of a long list: each one's first row, and the gravest thing in it."""
    size = -(-len(rows) // _OVERVIEW_SLOTS)
    slots = []
    for first in range(0, len(rows), size):
        part = rows[first : first + size]
        flagged = "flagged" if any(row.looping or row.findings for row in part) else ""
        slots.append((first, "failed" if any(row.failed for row in part) else flagged))
    return slots


def step_to_read(rows: Sequence[Row], findings: Sequence[Finding]) -> str:
    """Where the run went wrong, as well as can be told. `findings` come with the most telling first."""
    spans = [row for row in rows if not row.missing]
    present = {row.span_id for row in spans}
    if named := next((each.span_id for each in findings if each.span_id in present), None):
        return named
    # A failure spreads up to spans that began earlier, and one that the run got over came earlier too.
    failed = sorted((row for row in spans if row.failed), key=lambda row: (row.started_at, row.depth))
    # The last model call holds the whole conversation. Of two spans for one call, only one may have it.
    calls = sorted((row for row in spans if row.kind == StepKind.LLM), key=lambda row: row.has_content)
    return next((row.span_id for row in (*failed[-1:], *calls[-1:], *spans[:1])), "")
