import re
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "stop_own_run.py"


@pytest.mark.system
def test_a_harness_stops_its_own_looping_run(tmp_path):
    with Server(tmp_path) as server:
        command = [sys.executable, EXAMPLE, "--api", server.url, "--otlp", server.http_url]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        stopped = re.search(r"Stopped run (\w+) after (\d+) steps: loop", done.stdout)
        assert stopped, done.stdout + done.stderr
        run = server.run(stopped[1], agent="support", tool_calls=int(stopped[2]), stopped=True)
        wanted = {"looping": True, "confidence": "high", "subject": "lookup_order", "rounds": int(stopped[2])}
        assert wanted.items() <= run["loop"].items()
