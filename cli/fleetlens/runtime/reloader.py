"""Applies changed sampling settings without a restart."""

import logging
from collections.abc import Callable
from pathlib import Path

from prometheus_client import Gauge

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.load import load_settings
from fleetlens_core.settings.sampling import SamplingSettings

_LOG = logging.getLogger(__name__)
_RELOAD_FAILED = Gauge("fleetlens_settings_reload_failed", "1 while the settings file has an error.")


class Reloader:
    """Reads the settings file at each tick, and passes changed sampling settings to `apply`.

    It holds the file's last contents in memory. It compares contents and not modification times, because
    Kubernetes updates a mounted ConfigMap by swapping a symbolic link.
    """

    name = "reloader"
    interval = 2.0

    def __init__(self, config: Path, apply: Callable[[SamplingSettings], None]) -> None:
        self._config = config
        self._apply = apply
        self._applied = self._previous = self._read()

    def tick(self) -> bool:
        content, previous = self._read(), self._previous
        self._previous = content
        # Apply the contents only after two ticks have read the same, in case the file is half written.
        if content is not None and content == previous and content != self._applied:
            self._applied = content
            try:
                self._apply(load_settings(self._config).sampling)
            except FleetlensError as error:
                _RELOAD_FAILED.set(1)
                _LOG.error("Keeping the earlier sampling rules. %s", error)
            else:
                _RELOAD_FAILED.set(0)
                _LOG.info("Reloaded the sampling rules, rates and caps; other changes need a restart")
        return False

    def _read(self) -> bytes | None:
        # Read only regular files. A pipe, as from `--config <(...)`, can be read only once.
        try:
            return self._config.read_bytes() if self._config.is_file() else None
        except OSError:
            return None
