"""The distribution, installed as a user would install it, away from the checkout."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.server import FREE_PORTS
from testkit.traces import Trace

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]
PROJECT = Path(__file__).parents[2]


def newest_python():
    prefix = PROJECT / ".peers" / "python-3.14"
    if not (prefix / "bin" / "python").exists():
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "python=3.14"], check=True
        )
    return prefix / "bin" / "python"


def test_demo_and_analyze_run_from_the_wheel_alone_on_the_images_python(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(sys.executable, "-m", "build", "--outdir", "dist", PROJECT)
    run(newest_python(), "-m", "venv", "venv")
    [wheel] = (tmp_path / "dist").glob("*.whl")
    run("venv/bin/pip", "install", "--quiet", "--constraint", PROJECT / "constraints.txt", wheel)

    (tmp_path / "trace.pb").write_bytes(Trace().llm(1234).root().request().SerializeToString())
    [summary] = json.loads(run("venv/bin/fleetlens", "analyze", "trace.pb", "--json"))["runs"]
    assert summary["input_tokens"] == 1234

    shown = run("venv/bin/fleetlens", "demo", "--duration", "100s", *FREE_PORTS)
    for kind in ("loop", "context_risk", "context_exhausted", "environment_fault", "prefix_break"):
        assert re.search(rf"^{kind} ", shown, re.MULTILINE), shown
    assert re.search(r"^cohort_regression .*for prompt edit ", shown, re.MULTILINE), shown
    assert "+ Avoid tool calls where you can." in shown, shown
    assert re.search(r"runs, [1-9]\d* of them incomplete", shown), shown
