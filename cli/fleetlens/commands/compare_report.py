"""What `fleetlens compare` prints without `--json`."""

from collections.abc import Mapping

from rich.table import Table

from fleetlens import terminal
from fleetlens.terminal import print_line, printable
from fleetlens_analytics.cohorts.compare.report import Comparison, Direction, Estimate, MetricComparison
from fleetlens_analytics.cohorts.metrics import metric_named

_STYLES = {"worse": "red", "better": "green", "regression": "bold red", "pass": "bold green"}


def print_comparison(result: Comparison) -> None:
    for role, side in ("baseline ", result.baseline), ("candidate", result.candidate):
        cohort = ", ".join(f"{name}={value}" for name, value in side.cohort.items())
        failures = side.environment_failures
        failed = f", {failures:,} failed because of their environment" if failures else ""
        scored = f", {side.scored_runs:,} scored" if side.scored_runs not in (None, 0, side.runs) else ""
        print_line(f"{role}  {cohort}  ({side.runs:,} runs{scored}{failed})")
    methods = []
    if result.paired_tasks:
        methods.append(f"paired on {result.paired_tasks:,} tasks")
    if result.stratified_by:
        methods.append(f"stratified by {', '.join(result.stratified_by)}")
    if methods:
        print_line(f"method     {'; '.join(methods)}")
    for other in result.also_differs:
        print_line(
            f"differs    {other.name}: {_format_shares(other.baseline)} -> {_format_shares(other.candidate)}"
        )
    if result.metrics:
        table = Table(box=None, pad_edge=False)
        table.add_column("", overflow="fold")
        for heading in ("baseline", "candidate", "change", "95% interval", ""):
            table.add_column(heading, justify="right", no_wrap=True)
        for metric in result.metrics:
            _add_rows(table, metric)
        terminal.out.print("", table, sep="\n")
        if not all(metric.gates for metric in result.metrics):
            print_line("Metrics in brackets do not affect the result.")
    for warning in result.warnings:
        terminal.warn(warning)
    terminal.out.print()
    print_line(f"{result.verdict.upper()}. {result.summary}", _STYLES.get(result.verdict, "bold yellow"))


def _add_rows(table: Table, metric: MetricComparison) -> None:
    rows: list[tuple[str, Estimate | None]] = [
        (metric.metric if metric.gates else f"({metric.metric})", metric.overall)
    ]
    if metric.gates:
        if metric.with_environment_failures:
            rows.append(("  with environment failures", metric.with_environment_failures))
        if metric.unmatched and metric.unmatched.direction is Direction.WORSE:
            rows.append(("  with no similar runs", metric.unmatched))
        if any(each.baseline or each.candidate for each in metric.categories):
            rows += [(f"  {each.category}", each) for each in metric.categories]
    for name, estimate in rows:
        if estimate is None:
            table.add_row(printable(name), "-", "-")
        else:
            cells = _cells(estimate, metric)
            table.add_row(
                printable(name), *cells, style=_STYLES.get(estimate.direction) if metric.gates else "dim"
            )


def _cells(estimate: Estimate, metric: MetricComparison) -> list[str]:
    """Format one row. A share changes by percentage points, and a score with its own scale by its units."""
    bounded = metric_named(metric.metric).bounded
    unit = metric.unit if metric.unit and not metric.unit.is_quality else None

    def level(value: float) -> str:
        if unit:
            return unit.text(value)
        return f"{value:.1%}" if bounded else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def change(value: float) -> str:
        if unit:
            return unit.change_text(value)
        return f"{value * 100:+z.1f}" if bounded else f"{value:+z.0%}"

    low, high = estimate.low, estimate.high
    if unit and not unit.higher_is_better:
        low, high = high, low
    return [
        level(estimate.baseline),
        level(estimate.candidate),
        change(estimate.difference),
        "-" if low is None or high is None else f"{change(low)} to {change(high)}",
        "" if estimate.direction is Direction.UNCLEAR else estimate.direction.value,
    ]


def _format_shares(shares: Mapping[str, float]) -> str:
    return ", ".join(
        (value or "(none)") + (f" {share:.0%}" if share < 1 else "") for value, share in shares.items()
    )
