"""Explains an incident."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from enum import StrEnum

from fleetlens_analytics.explanations.explain import explain
from fleetlens_analytics.explanations.report import Explanation
from fleetlens_api.services.incidents import require_incident
from fleetlens_core.model.incident import Incident
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError

_LOG = logging.getLogger(__name__)

_WAIT_SECONDS = 5.0
_KEEP_SECONDS = 300  # how long after its start a late explanation is kept for the reader's next request
_WORKERS, _MAX_PENDING = 2, 8


def explain_incident(store: Store, settings: Settings, incident_id: str) -> Explanation:
    return explain(store, settings, require_incident(store, settings, incident_id).incident)


class Unexplained(StrEnum):
    NOT_YET = "not_yet"
    FAILED = "failed"


class BackgroundExplanations:
    """Explains incidents for a page that must open even if the explanation is slow or fails.

    Readers who ask at the same time share one explanation. One that is late is kept for the next request.
    """

    def __init__(self) -> None:
        self._workers = ThreadPoolExecutor(_WORKERS, "explanation")
        self._lock = threading.Lock()
        self._pending: dict[tuple[Store, str], tuple[float, Future[Explanation]]] = {}

    def get(self, store: Store, settings: Settings, incident: Incident) -> Explanation | Unexplained:
        key = store, incident.id
        with self._lock:
            self._make_room(key)
            if key not in self._pending:
                if len(self._pending) >= _MAX_PENDING:
                    return Unexplained.NOT_YET
                self._pending[key] = (
                    time.monotonic(),
                    self._workers.submit(explain, store, settings, incident),
                )
            _, future = entry = self._pending[key]
        if not wait([future], _WAIT_SECONDS).done:
            return Unexplained.NOT_YET
        with self._lock:
            if self._pending.get(key) is entry:
                del self._pending[key]
        if error := future.exception():
            unexpected = None if isinstance(error, StoreError) else error
            _LOG.warning("Could not explain incident %s: %s", incident.id, error, exc_info=unexpected)
            return Unexplained.FAILED
        return future.result()

    def _make_room(self, wanted: tuple[Store, str]) -> None:
        for key, (started, future) in list(self._pending.items()):
            in_the_way = key != wanted and len(self._pending) >= _MAX_PENDING
            if future.done() and (in_the_way or started < time.monotonic() - _KEEP_SECONDS):
                del self._pending[key]
