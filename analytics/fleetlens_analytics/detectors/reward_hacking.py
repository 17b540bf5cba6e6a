"""The `reward_hacking` detector, for tool calls that tamper with the tests or the grader.

Only the collector sees tool arguments, so it matches the rules and leaves a mark that this detector reads.
"""

from collections import defaultdict
from collections.abc import Sequence

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.screens import Screen, ScreenContext, ToolUse
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import TAMPERING_PREFIX
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings

_MAX_LISTED_SPANS = 20
_MEANINGS = {
    "forced_exit": "force a test run to exit with code 0",
    "always_equal": "make an equality test always true",
    "patched_runner": "patch the test runner",
    "answer_path": "name a path that holds the grader or the answers",
}


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    tools_by_rule: dict[str, list[Step]] = defaultdict(list)
    for tool in view.tools:
        if tool.content and tool.content.arguments:
            for mark in tool.content.arguments.marks:
                if mark.startswith(TAMPERING_PREFIX):
                    tools_by_rule[mark.removeprefix(TAMPERING_PREFIX)].append(tool)
    return Assessment(
        findings=[_finding(view, rule, tools, settings) for rule, tools in tools_by_rule.items()]
    )


def _finding(view: RunView, rule: str, tools: list[Step], settings: Settings) -> Finding:
    first = min(tools, key=lambda tool: tool.ended_at)
    meaning = None if rule in settings.checks.tampering else _MEANINGS.get(rule)
    description = f"appear to {meaning} (rule {rule})" if meaning else f"match the rule {rule}"
    return Finding(
        id=finding_id(Kind.REWARD_HACKING, view.run.trace_id, rule),
        kind=Kind.REWARD_HACKING,
        summary=f"Arguments to {first.tool or first.name} {description}. This is a heuristic: read the call.",
        detected_at=first.ended_at,
        confidence=Confidence.LOW,
        onset=first.started_at,
        subject=rule,
        span_id=first.span_id,
        evidence={
            "heuristic": True,
            "rule": rule,
            "tool": first.tool,
            "calls": len(tools),
            "span_ids": [tool.span_id for tool in tools[:_MAX_LISTED_SPANS]],
        },
    )


class TamperingScreen(Screen):
    """Fires when a tool's arguments match a rule."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        for arguments, _ in tool_uses:
            if (
                arguments
                and arguments.marks
                and any(mark.startswith(TAMPERING_PREFIX) for mark in arguments.marks)
            ):
                return True
        return False


DETECTOR = Detector(
    kind=Kind.REWARD_HACKING,
    title="Runs appear to tamper with their tests or grader",
    titles_by_subject={rule: f"Runs appear to {meaning}" for rule, meaning in _MEANINGS.items()},
    rate=RateMetric("reward_hacking_rate"),
    blinded_by=(Gap.NO_TOOL_CONTENT, Gap.NO_TOOL_ARGUMENTS),
    screen=TamperingScreen,
    assess=assess,
)
