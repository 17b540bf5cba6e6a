"""Types the tutorial's commands into one shell, and expects the output that it shows."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from testkit.otelcol import free_ports

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

PROJECT = Path(__file__).parents[2]
INSTALL = "make install && . .venv/bin/activate\n"


def test_the_tutorial_leads_from_an_uninstrumented_agent_to_an_alert(tmp_path):
    api, grpc, http, stand_ins = map(str, free_ports(4))
    ports = {"8420": api, "4318": http, "9000": stand_ins}

    def on_free_ports(path):
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda port: ports[port.group()], path.read_text())

    (tmp_path / "examples/tutorial").mkdir(parents=True)
    for file in (PROJECT / "examples/tutorial").glob("*.py"):
        (tmp_path / file.relative_to(PROJECT)).write_text(on_free_ports(file))
    page = on_free_ports(PROJECT / "docs/getting-started/tutorial.md")
    install, *commands = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    assert install == INSTALL  # `make test-system` has just done this
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TMPDIR": str(tmp_path),
        "FLEETLENS_PORT": api,
        "FLEETLENS_OTLP_GRPC_PORT": grpc,
        "FLEETLENS_OTLP_HTTP_PORT": http,
    }

    script = ["bash", "-e", "-c", "".join(commands)]
    shell = subprocess.Popen(
        script, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        output, _ = shell.communicate(timeout=600)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    assert shell.returncode == 0, output
    shown = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert shown
    assert re.search(".*".join(map(re.escape, shown)), output, re.DOTALL), output
    assert f"http://127.0.0.1:{api}/incidents/" in output
