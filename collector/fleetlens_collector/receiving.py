"""The half of a collector that senders wait for: the ports, and the spool that they write to."""

from typing import NamedTuple

from fleetlens_collector.receivers.intake import Intake
from fleetlens_collector.receivers.server import Receivers
from fleetlens_collector.spool.commit import Committer, Prepare
from fleetlens_collector.spool.directory import Spool
from fleetlens_core.clock import Clock
from fleetlens_core.settings import Settings

SPOOL_FOLDER = "spool"


class Ports(NamedTuple):
    grpc: int
    http: int


class Receiving:
    """Receives in threads of this process. `prepare`, if given, changes records before they are written."""

    def __init__(self, settings: Settings, clock: Clock, prepare: Prepare | None = None) -> None:
        self._settings = settings
        self._clock = clock
        self._prepare = prepare
        self._receivers: Receivers | None = None
        self.spool = Spool(settings.data_dir / SPOOL_FOLDER, settings.spool.max_bytes, clock)

    def start(self) -> Ports:
        try:
            self.spool.open()
            intake = Intake(self._settings, Committer(self.spool, self._prepare), self._clock)
            self._receivers = Receivers(self._settings, intake)
        except BaseException:
            self.spool.close()
            raise
        return Ports(self._receivers.grpc_port, self._receivers.http_port)

    def ready(self) -> bool:
        return self._receivers is not None and self._receivers.receiving and self.spool.has_room()

    def spool_bytes(self) -> tuple[int, int]:
        """Return the bytes that wait to be loaded, and those that are set aside."""
        return self.spool.size, self.spool.set_aside.size

    def stop(self) -> None:
        if self._receivers:
            self._receivers.stop()
        self.spool.seal()

    def close(self) -> None:
        self.stop()
        self.spool.close()
