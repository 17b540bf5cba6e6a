"""Starts and stops the collector's parts together: the receivers, the spool and the spool job."""

from prometheus_client import Gauge

from fleetlens_collector.loader import Loader
from fleetlens_collector.receivers.intake import Intake
from fleetlens_collector.receivers.server import Receivers
from fleetlens_collector.spool.commit import Committer
from fleetlens_collector.spool.directory import Spool
from fleetlens_collector.spool.job import SpoolJob
from fleetlens_collector.spool.set_aside import Loss
from fleetlens_collector.spool.trial import TrialProcess
from fleetlens_core.clock import SECOND
from fleetlens_core.jobs import Job
from fleetlens_core.metrics import LAG
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_SPOOL_BYTES = Gauge("fleetlens_spool_bytes", "Bytes that count towards spool.max_bytes.", ["state"])


class Collector:
    """The collector role of one process.

    Call `start`, and tick `job` for as long as the process runs. To shut down, call `stop`, tick `job` until
    it returns False, and call `close`.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._clock = store.clock
        self._loader = Loader(settings, store)
        self._spool = Spool(settings.data_dir / "spool", settings.spool.max_bytes, store.clock)
        self._receivers: Receivers | None = None
        self.spool_age = self._spool.oldest_age
        self._trial = TrialProcess(settings)
        self._job = SpoolJob(self._spool, self._loader.load, self._trial)
        self.job: Job = self._job
        self.grpc_port = settings.otlp_grpc_port
        self.http_port = settings.otlp_http_port
        """After `start`, these are the ports that were bound, even if the settings asked for port 0."""

    def start(self) -> None:
        """Open the spool and the ports. This does not use ClickHouse, so it works during an outage."""
        spool = self._spool
        committer = Committer(spool, self._loader.prepare if self._loader.strips_content else None)
        try:
            spool.open()
            self._receivers = Receivers(self._settings, Intake(self._settings, committer, self._clock))
        except BaseException:
            spool.close()
            raise
        self.grpc_port, self.http_port = self._receivers.grpc_port, self._receivers.http_port
        # The gauges are computed at each scrape, so they stay correct while a load hangs.
        LAG.labels(self.job.name).set_function(lambda: spool.oldest_age() / SECOND)
        _SPOOL_BYTES.labels("waiting").set_function(lambda: spool.size)
        _SPOOL_BYTES.labels("set_aside").set_function(lambda: spool.set_aside.size)

    def ready(self) -> bool:
        """Return True if a request would be accepted now."""
        return self._receivers is not None and self._receivers.receiving and self._spool.has_room()

    def take_losses(self) -> list[Loss]:
        """Return the damaged spool files and the set-aside spans found since the last call."""
        return self._job.take_losses()

    def stop(self) -> None:
        """Stop accepting requests. The job can still load what is in the spool."""
        if self._receivers:
            self._receivers.stop()
        self._spool.seal()

    def close(self) -> None:
        self.stop()
        self._trial.close()
        self._spool.close()
