"""Files do not say when their spans arrived, so `analyze` must not take any of them for a wrong clock."""

import json
import subprocess
import sys

from fleetlens_core.clock import DAY
from testkit.traces import Trace


def test_times_that_cannot_be_believed_are_replaced_and_not_moved(tmp_path):
    ordinary, odd = Trace().llm().llm().root(), Trace(at=DAY).llm(seconds=5).root()
    for name, trace in (("a.pb", ordinary), ("b.pb", odd)):
        (tmp_path / name).write_bytes(trace.request().SerializeToString())
    command = [sys.executable, "-m", "fleetlens", "analyze", "--json", str(tmp_path)]
    printed = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    runs = {run["trace_id"]: run for run in json.loads(printed)["runs"]}
    assert (runs[ordinary.id]["duration_seconds"], runs[odd.id]["duration_seconds"]) == (2, 0)
