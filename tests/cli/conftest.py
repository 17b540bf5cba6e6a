import gc
import os
import signal
import socket
import sys
from subprocess import CompletedProcess
from unittest import mock

import pytest

from fleetlens.main import main


@pytest.fixture
def run_command(monkeypatch, capsys):
    """`run_command(*arguments, **environment)` runs `fleetlens` in this process, which saves seconds.

    A process can host only one embedded engine, so a command that opens the embedded store needs
    `testkit.server.fleetlens`. The process-wide settings that a command changes are restored afterwards.
    """

    def run(*arguments, **environment):
        monkeypatch.setattr(sys, "argv", ["fleetlens", *map(str, arguments)])
        with mock.patch.dict(os.environ, environment), pytest.raises(SystemExit) as exited:
            main()
        return CompletedProcess(arguments, exited.value.code, *capsys.readouterr())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    threshold, switch_interval = gc.get_threshold(), sys.getswitchinterval()
    monkeypatch.setattr("fleetlens.terminal.start_logging", lambda: None)
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
    gc.unfreeze()
    gc.set_threshold(*threshold)
    sys.setswitchinterval(switch_interval)


@pytest.fixture
def closed_port():
    """A port that this test holds, and that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
