"""Replays trace files through the pipeline, into a temporary embedded store."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.abc import MetaPathFinder
from itertools import chain
from pathlib import Path

from rich.progress import Progress

from fleetlens import terminal
from fleetlens.replay.reading import read_into
from fleetlens.replay.simulation import Simulation
from fleetlens.replay.timeline import Timeline
from fleetlens_analytics.cohorts.scan.job import CohortScan
from fleetlens_analytics.judges.files import FileJudges, FileSample
from fleetlens_analytics.sampling.job import Sampler
from fleetlens_collector.redaction import Redactor
from fleetlens_core.clock import MINUTE, SimulatedClock, nanoseconds
from fleetlens_core.queries.steps import agents_in_batch
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import AnalyticsSettings
from fleetlens_core.settings.clickhouse import ClickHouseSettings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate

# The judges draw once, from all the runs. Until then the sampler must delete no spans. The scan waits too, so
# that it meets each score together with its run.
_AFTER_JUDGES = (CohortScan, Sampler)


@contextmanager
def replay_files(
    paths: Sequence[Path], settings: Settings, sample: FileSample | None = None
) -> Iterator[Store]:
    """Yield a store in which every trace in the files has been analysed and closed.

    The store is deleted afterwards. A ClickHouse server in the settings is never used. If judges are
    configured, they score runs from `sample`, which by default is all the runs.
    """
    with ExitStack() as stack:
        sys.meta_path.insert(0, hide_pandas := _HidePandas())
        stack.callback(sys.meta_path.remove, hide_pandas)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleetlens-")))
        overrides = {
            "data_dir": directory,
            "clickhouse": ClickHouseSettings(),
            # A wrong clock shows in the arrival times of spans, which files do not record.
            "analytics": AnalyticsSettings(correct_clocks=False),
        }
        settings = settings.model_copy(update=overrides)
        timeline = Timeline(stack.enter_context((directory / "timeline").open("w+b")), time.time_ns())

        with Progress(console=terminal.err, transient=True, disable=not terminal.err.is_terminal) as bar:
            read_into(timeline, paths, settings.limits, bar)

            analysing = bar.add_task("Analysing", total=timeline.items)
            batches = timeline.batches()
            first = next(batches, [])
            clock = SimulatedClock(first[0].received_at if first else time.time_ns())
            store = stack.enter_context(closing(Store(settings, clock, temporary=True)))
            migrate(store, settings)
            simulation = Simulation(settings, store)
            judges = FileJudges(settings, store, Redactor(settings).scores)
            all_jobs = simulation.jobs
            if settings.judges:
                simulation.jobs = [job for job in all_jobs if not isinstance(job, _AFTER_JUDGES)]
            known_agents: set[str] = set()
            for records in chain([first] if first else [], batches):
                clock.move_to(records[0].received_at)
                if new_agents := agents_in_batch(store, simulation.load(records)) - known_agents:
                    # Run the jobs now, while the runs are still open, to learn the new agent's baselines. Its
                    # first runs to close are then checked against those baselines.
                    known_agents |= new_agents
                    simulation.run_at(records[0].received_at)
                # Move past the settle time before running the jobs. A finished run is then summarised once,
                # as closed, and not first as an open run.
                simulation.run_at(records[0].received_at + nanoseconds(settings.sampling.settle))
                bar.advance(analysing, sum(record.items for record in records))
            simulation.finish()
            if settings.judges:
                judging = bar.add_task("Judging", total=None)
                judges.judge(
                    sample or FileSample(),
                    clock,
                    lambda done, total: bar.update(judging, completed=done, total=total),
                )
                simulation.run_at(clock.now() + MINUTE)  # the tracker adds the scores to the runs
                simulation.jobs = all_jobs
                simulation.finish()
        yield store


class _HidePandas(MetaPathFinder):
    """Makes pandas look uninstalled, which saves a tenth of the time for a small file.

    Fleetlens does not use pandas. But chdb installs it, and pyarrow imports it whenever it is installed.
    """

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)
