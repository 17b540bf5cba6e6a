"""Reads files into a timeline, with a progress bar and warnings."""

from collections.abc import Sequence
from pathlib import Path

from rich.progress import Progress

from fleetlens import terminal
from fleetlens.replay.files import read_paths
from fleetlens.replay.timeline import Timeline
from fleetlens_core.settings.intake import LimitSettings


def read_into(timeline: Timeline, paths: Sequence[Path], limits: LimitSettings, bar: Progress) -> None:
    reading = bar.add_task("Reading", total=None)
    for signal, parsed in read_paths(
        paths,
        limits,
        warn=terminal.warn,
        progress=lambda done, total: bar.update(reading, completed=done, total=total or None),
    ):
        timeline.add(signal, parsed.payload)
