"""A ClickHouse reached over HTTP: the one that the environment names, or the front on chDB."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

PEERS = Path(__file__).parents[1] / ".peers"
_FRONT = Path(__file__).with_name("clickhouse_http.py")
_OLDEST_CHDB = "4.0.1"  # engine 25.8


def given_server():
    """The `clickhouse` settings in `FLEETLENS_TEST_CLICKHOUSE_*`. Empty: the embedded engine."""
    names = {
        key: f"FLEETLENS_TEST_CLICKHOUSE_{key.upper()}" for key in ("url", "user", "password", "cluster")
    }
    return {key: os.environ[name] for key, name in names.items() if os.environ.get(name)}


def oldest_engine():
    """A directory that holds the oldest supported engine, to put first on a process's path."""
    directory = PEERS / f"chdb-{_OLDEST_CHDB}"
    if not directory.exists():
        partial = PEERS / f"chdb-partial-{os.getpid()}"
        install = ["install", "--quiet", "--no-deps", "--target", partial, f"chdb=={_OLDEST_CHDB}"]
        try:
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
            partial.rename(directory)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return directory


@contextmanager
def front(directory, *arguments, oldest=False):
    """Gives the URL of a new front. See clickhouse_http.py for the arguments."""
    environment = {**os.environ, "PYTHONPATH": str(oldest_engine())} if oldest else None
    command = [sys.executable, "-P", _FRONT, directory, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "The front did not start."
            yield url
        finally:
            process.kill()
