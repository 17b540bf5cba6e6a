"""Runs the pipeline over files, on a temporary embedded store."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path

from rich.progress import Progress

from fleetlens import terminal
from fleetlens.replay.files import read_paths
from fleetlens.replay.simulation import Simulation
from fleetlens.replay.timeline import Timeline
from fleetlens_core.clock import SimulatedClock, nanoseconds
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import AnalyticsSettings
from fleetlens_core.settings.clickhouse import ClickHouseSettings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate


@contextmanager
def replayed(paths: Sequence[Path], settings: Settings) -> Iterator[Store]:
    """A store in which every trace in the files has closed. It never touches a configured server."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleetlens-")))
        scratch = {
            "data_dir": directory,
            "clickhouse": ClickHouseSettings(),
            "analytics": AnalyticsSettings(correct_clocks=False),  # files do not say when their spans arrived
        }
        settings = settings.model_copy(update=scratch)
        timeline = Timeline(stack.enter_context((directory / "timeline").open("w+b")), time.time_ns())

        with Progress(console=terminal.err, transient=True, disable=not terminal.err.is_terminal) as bar:
            reading = bar.add_task("Reading", total=None)
            for signal, parsed in read_paths(
                paths,
                settings.limits,
                warn=terminal.warn,
                progress=lambda done, total: bar.update(reading, completed=done, total=total or None),
            ):
                timeline.add(signal, parsed.payload)

            analysing = bar.add_task("Analysing", total=timeline.items)
            releases = timeline.releases()
            first = next(releases, [])
            clock = SimulatedClock(first[0].received_at if first else time.time_ns())
            store = stack.enter_context(closing(Store(settings, clock)))
            migrate(store, settings)
            simulation = Simulation(settings, store)
            known: set[str] = set()
            for records in chain([first] if first else [], releases):
                clock.move_to(records[0].received_at)
                if new := _agents(store, simulation.load(records)) - known:
                    # An agent's habits are learned from open runs, in time to judge the first that close.
                    known |= new
                    simulation.run_at(records[0].received_at)
                # Waiting out `settle` first spares a finished run a summary as an open one.
                simulation.run_at(records[0].received_at + nanoseconds(settings.sampling.settle))
                bar.advance(analysing, sum(record.items for record in records))
            simulation.finish()
        yield store


def _agents(store: Store, batch_id: str) -> set[str]:
    rows = store.rows("SELECT DISTINCT agent FROM steps WHERE batch_id = {id:String}", {"id": batch_id})
    return {agent for (agent,) in rows}
