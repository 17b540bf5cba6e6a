"""Loops: runs that keep going without getting anywhere."""

from fleetlens_analytics.detectors.detector import Detector, RateMetric
from fleetlens_analytics.detectors.loops.detector import assess
from fleetlens_analytics.detectors.loops.screen import LoopScreen
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import Pattern

DETECTOR = Detector(
    kind=Kind.LOOP,
    title="Runs are looping",
    subject_format=" on {}",
    titles_by_subject={Pattern.RUNAWAY: "Runs are going far beyond their usual size"},
    rate=RateMetric("loop_rate"),
    needs=(
        Gap.NO_TOOL_CONTENT,
        Gap.NO_REPLY_CONTENT,
        Gap.DROPPED_ATTRIBUTES,
        Gap.ONE_TRACE_PER_CALL,
        Gap.ORPHANS,
    ),
    screen=LoopScreen,
    assess=assess,
)
