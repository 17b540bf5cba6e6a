"""The whole pipeline on a simulated clock, for timeline tests."""

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from fleetlens.replay.simulation import Simulation
from fleetlens_collector.otlp.parse import parse_request
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import SECOND
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Source
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.queries.trace_index import first_seen_times
from fleetlens_core.queries.verdicts import read_verdicts
from testkit.traces import Trace


class Fleet:
    def __init__(self, settings, store, jobs=None):
        """`jobs` are the names of the jobs to run. The default is all that `analyze` runs."""
        self.settings = settings
        self._job_names = jobs
        self.store = store
        self.clock = store.clock
        self.restart()

    def restart(self):
        """Lose everything that is only in memory."""
        self.simulation = Simulation(self.settings, self.store)
        if self._job_names is not None:
            chosen = [job for job in self.simulation.jobs if job.name in self._job_names]
            assert len(chosen) == len(self._job_names), f"unknown job among {self._job_names}"
            self.simulation.jobs = chosen

    def job(self, name):
        [job] = [job for job in self.simulation.jobs if job.name == name]
        return job

    def record(self, item, source=Source.AGENT):
        """From a `Trace`, an OTLP request message, or a trace request's protobuf or JSON bytes."""
        message = item.request() if isinstance(item, Trace) else item
        signal = Signal.LOGS if isinstance(message, ExportLogsServiceRequest) else Signal.TRACES
        body = message if isinstance(message, bytes) else message.SerializeToString()
        parsed = parse_request(signal, body, json=body.startswith(b"{"), limits=self.settings.limits)
        now = self.clock.now()
        return Record(
            signal=signal, payload=parsed.payload, items=parsed.items, received_at=now, source=source
        )

    def send(self, *items, source=Source.AGENT):
        """Load the items as one batch and let two seconds pass."""
        self.simulation.load([self.record(item, source) for item in items])
        self.advance(2)

    def advance(self, seconds, *, every=None):
        """Move the clock, running the jobs that are due at the end, or `every` so many seconds."""
        end = self.clock.now() + int(seconds * SECOND)
        while every and self.clock.now() + every * SECOND < end:
            self.simulation.run_at(self.clock.now() + int(every * SECOND))
        self.simulation.run_at(end)

    def finish(self):
        """Let every trace close and every job catch up."""
        self.simulation.finish()

    def run(self, trace):
        return read_summaries(self.store, self._key(trace)).get(getattr(trace, "id", trace))

    def verdict(self, trace):
        return read_verdicts(self.store, self._key(trace)).get(getattr(trace, "id", trace))

    def runs(self):
        return self.store.select(Run, "FROM runs ORDER BY started_at, trace_id")

    def findings(self, kind=None):
        found = self.store.select(
            Finding, "FROM findings FINAL WHERE status != 'withdrawn' ORDER BY detected_at"
        )
        return [finding for finding in found if kind in (None, finding.kind)]

    def _key(self, trace):
        return first_seen_times(self.store, [getattr(trace, "id", trace)])
