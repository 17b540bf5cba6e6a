"""A batch that kills the process is set aside, and a process that is merely killed sets nothing aside.

No input is known that crashes Fleetlens, so a start-up hook adds the bug to every Python process.
"""

import os
import signal
import subprocess

import pytest

from fleetlens_collector.spool import segment
from fleetlens_collector.spool.directory import Spool
from fleetlens_core.clock import WallClock
from testkit.server import COMMAND, FREE_PORTS, Server, eventually
from testkit.traces import Trace
from tests.support.otlp import record_of
from tests.support.requests import spans_in

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

HOOK = """
import ctypes, os, resource, signal, sys
from fleetlens_core.store import Store

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
insert_arrow = Store.insert_arrow

def faulty(self, table, rows, token=None):
    if table == "hot_spans":
        names = rows["name"].to_pylist()
        {fault}
    insert_arrow(self, table, rows, token)

Store.insert_arrow = faulty
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def server_with(directory, fault, *traces):
    """A server that has not been started, with the traces in one spool file."""
    (directory / "sitecustomize.py").write_text(HOOK.format(fault=fault))
    path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    server = Server(directory, env={"PYTHONPATH": path})
    spool = Spool(server.data_dir / "spool", 2**30, WallClock())
    spool.open()
    spool.write([record_of(trace.request()) for trace in traces])
    spool.close()

    def dies():
        command = [*COMMAND, "serve", "--data-dir", server.data_dir, *FREE_PORTS]
        return subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, timeout=120).returncode != 0

    return server, dies


def set_aside(server):
    files = sorted(server.data_dir.glob("spool/set-aside/*.spool"))
    records = [record for path in files for record in segment.decode(path.read_bytes()).records]
    return [span.name for record in records for span in spans_in(record.payload)]


def test_a_span_that_kills_the_process_is_set_aside_alone_and_the_next_one_kills_nothing(tmp_path):
    before, guilty, after = Trace().llm().root(), Trace().span("out of memory").root(), Trace().llm().root()
    fault = f"'out of memory' in names and {KILL}; 'segfault' in names and ctypes.string_at(0)"
    server, dies = server_with(tmp_path, fault, before, guilty, after)
    assert [dies(), dies()] == [True, True]

    with server:
        eventually(lambda: set_aside(server) or server.process.poll(), seconds=240)
        assert set_aside(server) == ["out of memory"]
        for trace, spans in ((before, 2), (guilty, 1), (after, 2)):
            server.run(trace, spans=spans)
        server.send(Trace().span("segfault"))
        eventually(lambda: len(set_aside(server)) == 2 or server.process.poll())
        assert sorted(set_aside(server)) == ["out of memory", "segfault"]
        assert "because loading them kills the process" in server.log
        assert server.stop(signal.SIGTERM) == 0
    assert not (server.data_dir / "spool-trial").exists()


@pytest.mark.parametrize("victims", ["'serve' in sys.argv", "True"], ids=["the server", "every process"])
def test_deaths_during_a_load_that_are_not_the_batchs_fault_set_nothing_aside(tmp_path, victims):
    trace = Trace().root()
    server, dies = server_with(tmp_path, f"{victims} and {KILL}", trace)
    assert [dies() for _ in range(3)] == [True] * 3

    (tmp_path / "sitecustomize.py").unlink()
    with server:
        server.run(trace, spans=1)
        assert server.stop() == 0
    assert list(server.data_dir.glob("spool/*")) == []
