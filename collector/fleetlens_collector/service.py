"""Starts and stops the collector's parts together: the receivers, the spool and the spool job."""

import math
from collections.abc import Callable

from prometheus_client import Gauge

from fleetlens_collector.loader import Loader
from fleetlens_collector.receiving import Receiving
from fleetlens_collector.receiving_process import ReceivingProcess
from fleetlens_collector.spool.job import SpoolJob
from fleetlens_collector.spool.set_aside import Loss
from fleetlens_collector.spool.trial import TrialProcess
from fleetlens_core.clock import SECOND
from fleetlens_core.errors import FleetlensError
from fleetlens_core.jobs import Job
from fleetlens_core.metrics import LAG
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_SPOOL_BYTES = Gauge("fleetlens_spool_bytes", "Bytes that count towards spool.max_bytes.", ["state"])


class Collector:
    """The collector role of one process.

    Call `start`, and tick `job` for as long as the process runs. To shut down, call `stop`, tick `job` until
    it returns False, and call `close`.

    Requests are received in a child process, unless `in_process` is true. A simulated clock cannot be shared
    with a child. Nor would a child help if no content may be stored: a request is then decoded before it is
    acknowledged.
    """

    def __init__(self, settings: Settings, store: Store, *, in_process: bool = False) -> None:
        loader = Loader(settings, store)
        self._receiving: Receiving | ReceivingProcess
        if in_process or store.clock.simulated or loader.strips_content:
            self._receiving = Receiving(
                settings, store.clock, loader.prepare if loader.strips_content else None
            )
        else:
            self._receiving = ReceivingProcess(settings)
        self.spool_age = self._receiving.spool.oldest_age
        self._trial = TrialProcess(settings)
        self._job = SpoolJob(self._receiving.spool, loader.load, self._trial)
        self.job: Job = self._job
        self.grpc_port = settings.otlp_grpc_port
        self.http_port = settings.otlp_http_port
        """After `start`, these are the ports that were bound, even if the settings asked for port 0."""

    def start(self) -> None:
        """Open the spool and the ports. This does not use ClickHouse, so it works during an outage."""
        receiving = self._receiving
        self.grpc_port, self.http_port = receiving.start()
        # The gauges are computed at each scrape, so they stay correct while a load hangs.
        LAG.labels(self.job.name).set_function(_or_nan(lambda: self.spool_age() / SECOND))
        _SPOOL_BYTES.labels("waiting").set_function(_or_nan(lambda: receiving.spool_bytes()[0]))
        _SPOOL_BYTES.labels("set_aside").set_function(_or_nan(lambda: receiving.spool_bytes()[1]))

    def ready(self) -> bool:
        """Return True if a request would be accepted now."""
        return self._receiving.ready()

    def take_losses(self) -> list[Loss]:
        """Return the damaged spool files and the set-aside spans found since the last call."""
        return self._job.take_losses()

    def stop(self) -> None:
        """Stop accepting requests. The job can still load what is in the spool."""
        self._receiving.stop()

    def close(self) -> None:
        self._trial.close()
        self._receiving.close()


def _or_nan(read: Callable[[], float]) -> Callable[[], float]:
    """The other metrics must still be served while the receiving process cannot start."""

    def value() -> float:
        try:
            return read()
        except FleetlensError:
            return math.nan

    return value
