"""A sample detector, `oversized_result`: a tool returned so much text that it crowds the model's context.

To try it, copy this file into `analytics/fleetlens_analytics/detectors/`, and add this line to `Kind` in
`core/fleetlens_core/model/kinds.py`:

    OVERSIZED_RESULT = "oversized_result"

Findings, incidents, alerts, the rate metric, the coverage report and the pages all follow from `DETECTOR`.
"""

from collections.abc import Sequence

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.screens import Screen, ScreenContext, ToolUse
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.finding import Finding, finding_id
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings

_KIND = Kind("oversized_result")
_MAX_CHARS = 50_000  # about 14,000 tokens


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    """Return one finding for each tool that gave an oversized result, pointing at its first such call."""
    findings: dict[str, Finding] = {}
    for tool in view.tools:
        result = tool.content.result if tool.content else None
        if result and result.chars > _MAX_CHARS and tool.tool not in findings:
            findings[tool.tool] = Finding(
                id=finding_id(_KIND, view.run.trace_id, tool.tool),
                kind=_KIND,
                summary=f"{tool.tool} returned {result.chars:,} characters.",
                detected_at=tool.ended_at,
                subject=tool.tool,
                span_id=tool.span_id,
                evidence={"chars": result.chars},
            )
    return Assessment(findings=list(findings.values()))


class OversizedResultScreen(Screen):
    """Optional. Under load, it gets the run assessed as soon as an oversized result arrives."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        return any(result and result.chars > _MAX_CHARS for _, result in tool_uses)


DETECTOR = Detector(
    kind=_KIND,
    title="Oversized results",
    subject_format=" from {}",
    highest_severity=Severity.WARNING,
    rate=RateMetric("oversized_result_rate"),
    blinded_by=(Gap.NO_TOOL_CONTENT,),
    screen=OversizedResultScreen,
    assess=assess,
)
