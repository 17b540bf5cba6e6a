"""The waterfall on the Run page: a trace's spans in tree order, and the choice of which ones to show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from fleetlens_analytics.runs.tree import Tree
from fleetlens_api.models.findings import Finding
from fleetlens_api.services.traces import SpanTiming, tool_of
from fleetlens_core.clock import SECOND, plausible
from fleetlens_core.model.span import STATUS_ERROR
from fleetlens_core.model.step import ErrorClass, Step, StepKind

PAGE_SIZE = 300
"""The number of rows on a page: enough for most runs, and few enough to draw quickly."""

_ROWS_ABOVE_OPEN_SPAN = 40  # used if the open span is not on the first page
_OVERVIEW_SEGMENTS = 200
_MIN_BAR_WIDTH = 0.5  # percent of the axis, about a pixel


@dataclass(slots=True)
class Row:
    span_id: str
    name: str
    started_at: int
    ended_at: int
    """Both times are 0 if the sender's times are not plausible."""
    tool: str = ""
    """Shown in place of a span name that does not say which tool ran, such as `ai.toolCall`."""
    failed: bool = False
    missing: bool = False
    """True if the row is a placeholder for a parent that has not arrived."""
    depth: int = 0
    kind: str = StepKind.OTHER
    tokens: int | None = None
    has_content: bool = False
    looping: bool = False
    round: str = ""
    """A label such as `round 3`, on the first step of each round of a loop."""
    findings: list[Finding] = field(default_factory=list)
    """The findings that point at this span."""
    left: float = 0
    width: float = 0
    """The position and width of the bar, in percent of the time axis."""

    @property
    def seconds(self) -> float | None:
        return (self.ended_at - self.started_at) / SECOND if self.started_at and not self.missing else None

    def matches(self, text: str, only: str) -> bool:
        """Apply the waterfall's filter form. `only` is empty, `failed`, `flagged` or a kind of step."""
        wanted = {"": True, "failed": self.failed, "flagged": self.looping or bool(self.findings)}
        names = f"{self.name} {self.tool} {self.span_id}".lower()
        return wanted.get(only, self.kind == only) and text.lower() in names


@dataclass(frozen=True)
class Window:
    """The rows that one page of the waterfall shows."""

    rows: Sequence[Row]
    first: int
    """The index of `rows[0]` among all rows."""
    total: int
    page_size: int
    open_span: str
    """The id of the span to show in the panel. Empty if there are no spans."""
    overview: list[tuple[int, str]]
    """For the bar above a waterfall that has several pages: each segment's first row and CSS class."""


def build_rows(
    spans: Sequence[SpanTiming], tree: Tree, steps: Mapping[str, Step], clock_offsets: Sequence[int], now: int
) -> list[Row]:
    """Return a row for each span and each missing parent, in tree order.

    `steps` may be empty, because spans are stored for longer than steps. `clock_offsets` are the offsets of
    any wrong clocks in the trace. The rows then use corrected times, as the run's summary does.
    """
    children: dict[str, dict[str, Row]] = defaultdict(dict)
    orphans_by_parent: dict[str, list[Row]] = defaultdict(list)
    span_ids = {span.span_id for span in spans}
    for span in spans:
        row = _span_row(span, steps.get(span.span_id), clock_offsets, now)
        # The tree was read after the spans, so it may include a parent that arrived in between.
        parent_came_later = span.span_id in tree.parents and span.parent_span_id not in span_ids
        if span.span_id in tree.orphans or parent_came_later:
            orphans_by_parent[span.parent_span_id].append(row)
        else:
            children[tree.parents.get(span.span_id, "")][span.span_id] = row
    for parent, orphans in orphans_by_parent.items():
        key = f"missing-{parent}"
        start = min((row.started_at for row in orphans if row.started_at), default=0)
        children[""][key] = Row(key, parent, start, max(row.ended_at for row in orphans), missing=True)
        children[key] = {row.span_id: row for row in orphans}
    return list(_in_tree_order(children))


def _span_row(span: SpanTiming, step: Step | None, clock_offsets: Sequence[int], now: int) -> Row:
    start, end = span.start_time, span.end_time
    if clock_offsets and step and start:
        start, end = step.started_at, step.ended_at
    elif clock_offsets and start and not plausible(start, now):
        start, end = start - clock_offsets[0], end - clock_offsets[0]
    if not (plausible(start, now) and plausible(end, now)):
        start = end = 0
    row = Row(span.span_id, span.name, start, max(start, end), span.tool, span.status_code == STATUS_ERROR)
    if step:
        row.tool = tool_of(step)
        row.kind = step.kind
        row.tokens = step.input_tokens if step.kind is StepKind.LLM else None
        row.has_content = step.content is not None
        row.failed = step.error not in (ErrorClass.NONE, ErrorClass.CONTROL_FLOW)
    return row


def _in_tree_order(children: Mapping[str, Mapping[str, Row]]) -> Iterator[Row]:
    """Walk the tree depth first. A chain of parents can be too long for recursion."""

    def children_last_first(parent: str) -> list[Row]:
        siblings = children.get(parent, {}).values()
        return sorted(siblings, key=lambda row: (row.started_at, row.span_id), reverse=True)

    stack = children_last_first("")
    while stack:
        row = stack.pop()
        yield row
        for child in children_last_first(row.span_id):
            child.depth = row.depth + 1
            stack.append(child)


def position_bars(rows: Sequence[Row], *, whole_trace: bool) -> float:
    """Set each row's `left` and `width`, and return the length of the time axis in seconds.

    For part of a trace, the axis covers only the spans without children, because a parent may last for the
    whole run.
    """
    leaves = [row for row, after in pairwise(rows) if after.depth <= row.depth] + list(rows[-1:])
    timed = [row for row in (rows if whole_trace else leaves) if row.started_at]
    start = min((row.started_at for row in timed), default=0)
    length = max((row.ended_at for row in timed), default=0) - start
    for row in (row for row in rows if row.started_at):
        left, right = (
            min(max(100 * (at - start) / (length or 1), 0), 100) for at in (row.started_at, row.ended_at)
        )
        row.width = max(_MIN_BAR_WIDTH, round(right - left, 2))
        row.left = round(min(left, 100 - row.width), 2)
    return length / SECOND


def mark_findings(rows: Sequence[Row], findings: Sequence[Finding]) -> None:
    """Mark the span that each finding points at, and the spans in each round of a loop."""
    by_id = {row.span_id: row for row in rows}
    for finding in findings:
        if finding.span_id in by_id:
            by_id[finding.span_id].findings.append(finding)
        rounds = finding.round_span_ids
        # For a long loop, the first half of the list has the first rounds and the second half has the last.
        unlisted = finding.loop_rounds - len(rounds)
        for index, span_ids in enumerate(rounds):
            members = [by_id[span_id] for span_id in span_ids if span_id in by_id]
            for row in members:
                row.looping = True
            if members:
                members[0].round = f"round {index + 1 + (unlisted if index >= len(rounds) / 2 else 0):,}"


def choose_window(
    rows: Sequence[Row], findings: Sequence[Finding], span_id: str | None, first: int | None
) -> Window:
    """Choose the rows to show and the span to open. If the URL gives only one, derive the other from it."""
    if first is not None:
        first = min(first, max(0, len(rows) - 1))
    candidates = rows if first is None else rows[first : first + PAGE_SIZE]
    open_span = span_id or _span_to_open(candidates, findings)
    if first is None:
        index = next((at for at, row in enumerate(rows) if row.span_id == open_span), 0)
        first = 0 if index < PAGE_SIZE else index - _ROWS_ABOVE_OPEN_SPAN
    overview = _overview(rows) if len(rows) > PAGE_SIZE else []
    return Window(rows[first : first + PAGE_SIZE], first, len(rows), PAGE_SIZE, open_span, overview)


def _overview(rows: Sequence[Row]) -> list[tuple[int, str]]:
    """Split the rows into equal segments, and label each by the most serious thing in it."""
    size = -(-len(rows) // _OVERVIEW_SEGMENTS)
    segments = []
    for first in range(0, len(rows), size):
        part = rows[first : first + size]
        flagged = "flagged" if any(row.looping or row.findings for row in part) else ""
        segments.append((first, "failed" if any(row.failed for row in part) else flagged))
    return segments


def _span_to_open(rows: Sequence[Row], findings: Sequence[Finding]) -> str:
    """Return the span where the run most likely went wrong. `findings` has the most relevant first."""
    spans = [row for row in rows if not row.missing]
    present = {row.span_id for row in spans}
    if named := next((each.span_id for each in findings if each.span_id in present), None):
        return named
    # Prefer the failed span that started last. Earlier ones are its parents, or errors that the run survived.
    failed = sorted((row for row in spans if row.failed), key=lambda row: (row.started_at, row.depth))
    # Otherwise prefer the last model call, which has the whole conversation. If two spans describe one call,
    # perhaps only one of them has the content.
    calls = sorted((row for row in spans if row.kind == StepKind.LLM), key=lambda row: row.has_content)
    return next((row.span_id for row in (*failed[-1:], *calls[-1:], *spans[:1])), "")
