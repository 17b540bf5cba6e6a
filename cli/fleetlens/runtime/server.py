"""Starts and stops the roles of one `serve` process, in an order that loses no data."""

import gc
import logging
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from fleetlens.runtime.analytics import Analytics
from fleetlens.runtime.api_port import ApiPort
from fleetlens.runtime.data_dir import locked
from fleetlens.runtime.runner import Runner, Supervisor
from fleetlens_analytics.health import stalls
from fleetlens_analytics.health.part_check import PartCheck
from fleetlens_analytics.health.reporter import Reporter
from fleetlens_api.app import create_app
from fleetlens_collector.receivers.sockets import listen
from fleetlens_collector.redaction import Redactor
from fleetlens_collector.service import Collector
from fleetlens_core.access import Access, is_loopback
from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.jobs import Job
from fleetlens_core.model.health import SPOOL, Damage
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TRACKER
from fleetlens_core.store.migrations import migrate

_LOG = logging.getLogger(__name__)
# Acknowledging a request needs the interpreter lock several times, so threads must hand it over quickly.
_THREAD_SWITCH_SECONDS = 0.001
_ALLOCATIONS_PER_COLLECTION = 50_000


class Server:
    """A context manager. While it is open, the ports are bound and `settings` has their real numbers."""

    def __init__(self, settings: Settings, config: Path | None = None) -> None:
        _check_settings(settings)
        self.settings = settings
        self.store = Store(settings, WallClock())
        self._config = config
        self._analytics: Analytics | None = None
        self._collector: Collector | None = None
        self._supervisor = Supervisor(settings)
        self._reporter: Reporter | None = None
        self._spool_runner: Runner | None = None
        self._runners: list[Runner] = []
        """The runners that are not the analytics role's."""
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        # Garbage collection pauses acknowledgements. Collect less often, and skip what the imports created.
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        gc.freeze()
        with ExitStack() as stack:
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self, stack: ExitStack) -> None:
        settings = self.settings
        collects = Role.COLLECTOR in settings.roles
        if collects or self.store.embedded:
            stack.enter_context(locked(settings.data_dir))
        socket = stack.enter_context(listen(settings.host, settings.port, "the API", "--port"))
        ports = {"port": socket.getsockname()[1]}
        if collects:
            self._collector = collector = Collector(settings, self.store)
            collector.start()
            stack.callback(collector.close)
            ports |= {"otlp_grpc_port": collector.grpc_port, "otlp_http_port": collector.http_port}
        self.settings = settings = settings.model_copy(update=ports)
        self._supervisor = supervisor = Supervisor(settings)

        # A process that only collects must start while ClickHouse is down: that is what the spool is for.
        only_collects = set(settings.roles) == {Role.COLLECTOR}
        if not only_collects:
            self._migrate()
        self._build_jobs(only_collects)
        app = create_app(
            settings,
            self.store,
            ready=self._why_not_ready,
            redact=Redactor(settings).scores,
            alive=supervisor.why_restart,
            stalls=supervisor.stalls,
        )
        api = ApiPort(settings, app, socket)
        supervisor.start(self._runners)
        stack.callback(self._stop, api)
        if self._analytics:
            self._analytics.start()

    def _migrate(self) -> None:
        try:
            migrate(self.store, self.settings)
        except StoreError as error:
            # The table of applied migrations may be damaged. If so, set the damaged part aside and try
            # again. That is safe, because every migration can be repeated.
            try:
                PartCheck(self.settings, self.store).check_table("schema_migrations")
            except StoreError:
                raise error from error.__cause__
            migrate(self.store, self.settings)

    def _build_jobs(self, only_collects: bool) -> None:
        settings, store, supervisor, collector = self.settings, self.store, self._supervisor, self._collector
        if set(settings.roles) == {Role.API}:
            return
        self._reporter = Reporter(settings, store, supervisor.stalls, self._take_spool_damage)
        self._runners = [Runner(self._reporter)]
        if Role.ANALYTICS in settings.roles:
            spool_age = collector.spool_age if collector else lambda: 0
            self._analytics = Analytics(settings, store, supervisor, self._reporter, self._config, spool_age)
        if collector:
            job = _OnceMigrated(collector.job, settings, store) if only_collects else collector.job
            self._spool_runner = Runner(job, reader_is_overloaded=lambda: supervisor.is_overloaded(TRACKER))
            self._runners.append(self._spool_runner)

    def _take_spool_damage(self) -> list[Damage]:
        return [
            Damage(
                id=f"{SPOOL}/{loss.file}",
                place=SPOOL,
                file=loss.file,
                problem=loss.problem,
                rows=loss.spans,
                found_at=self.store.clock.now(),
                repaired=True,
            )
            for loss in (self._collector.take_losses() if self._collector else ())
        ]

    def _why_not_ready(self) -> str | None:
        # While ClickHouse is down every job stalls, but a collector stays ready so that it can still spool.
        spooling = self._collector and self._reporter and not self._reporter.store_works
        stalled = [each for each in self._supervisor.stalls() if each.job not in (SPOOL, Reporter.name)]
        if stalled and not spooling:
            return " ".join(map(stalls.describe, stalled))
        if self._collector:
            return None if self._collector.ready() else "The spool is full, or the receivers have stopped."
        try:
            self.store.ping()
        except StoreError:
            return "ClickHouse does not answer."
        return None

    def _stop(self, api: ApiPort) -> None:
        deadline = time.monotonic() + self.settings.spool.drain_timeout.total_seconds()
        if self._collector:
            self._collector.stop()
        for runner in self._runners:
            runner.stop()
        if self._analytics:
            self._analytics.stop()
        if self._spool_runner and not (
            self._spool_runner.join(deadline) and self._spool_runner.drain(deadline)
        ):
            _LOG.warning(
                "The spool is not empty; it will be loaded at the next start with this data directory"
            )
        if self._analytics:
            self._analytics.end_lease(deadline)
        api.stop()
        # Closing the engine would hang if a query is still running. In that case just exit: every job is
        # safe to interrupt.
        if all(runner.join(deadline) for runner in self._supervisor.runners):
            self.store.close()


class _OnceMigrated:
    """Wraps a job so that its first tick migrates the database. A failure is retried at the next tick."""

    def __init__(self, job: Job, settings: Settings, store: Store) -> None:
        self.name, self.interval = job.name, job.interval
        self._job, self._settings, self._store = job, settings, store
        self._migrated = False

    def tick(self) -> bool:
        if not self._migrated:
            migrate(self._store, self._settings)
            self._migrated = True
        return self._job.tick()


def _check_settings(settings: Settings) -> None:
    if settings.clickhouse.url is None and (
        set(settings.roles) != set(Role) or settings.analytics.replicas > 1
    ):
        raise FleetlensError(
            "Separate roles and replicas need a shared ClickHouse server: set clickhouse.url, or drop --role."
        )
    if not (is_loopback(settings.host) or Access(settings).needs_token or settings.access.allow_anonymous):
        raise FleetlensError(
            f"Binding {settings.host} without tokens would let anyone on the network read your traces."
            " Set access.tokens, or pass --allow-anonymous."
        )
