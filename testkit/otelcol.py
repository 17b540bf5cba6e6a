"""A real OpenTelemetry Collector, built from testkit/otelcol_build into .peers when it is first needed."""

import hashlib
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import yaml

_SOURCE = Path(__file__).with_name("otelcol_build")
_PEERS = Path(__file__).parents[1] / ".peers"
_NO_OWN_METRICS = "service: {telemetry: {metrics: {level: none}}}"  # they would take a fixed port


def binary(optimised=False):
    """Without optimisation it builds much sooner, which suits everything but a benchmark."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_SOURCE.iterdir())))
    built = _PEERS / f"otelcol-{digest.hexdigest()[:12]}{'-optimised' if optimised else ''}"
    if not built.exists():
        if not shutil.which("go"):
            raise RuntimeError("The test Collector is built with Go 1.26 or later; put `go` on the PATH.")
        _PEERS.mkdir(exist_ok=True)
        # Go keeps its telemetry setting with the user's configuration, so it gets a directory of its own.
        user_settings = subprocess.check_output(["go", "env", "GOENV"], text=True).strip()
        environment = {**os.environ, "XDG_CONFIG_HOME": str(_PEERS / "go-config"), "GOENV": user_settings}
        subprocess.run(["go", "telemetry", "off"], env=environment, check=True)
        flags = [f"-gcflags=all={'' if optimised else '-N -l '}-dwarf=false", "-ldflags=-s -w"]
        partial = built.with_suffix(f".{os.getpid()}")
        subprocess.run(["go", "build", *flags, "-o", partial, "."], cwd=_SOURCE, env=environment, check=True)
        partial.rename(built)
    return built


def free_ports(count):
    """The Collector cannot say which port it was given, so its ports are chosen for it."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Otelcol:
    """Runs inside `with`. `config` is a file or its contents."""

    def __init__(self, directory, config, environment=None, optimised=False):
        directory.mkdir(parents=True, exist_ok=True)
        if not isinstance(config, Path):
            (directory / "otelcol.yaml").write_text(yaml.safe_dump(config))
            config = directory / "otelcol.yaml"
        self._command = [binary(optimised), "--config", config, "--config", "env:NO_OWN_METRICS"]
        self._environment = {**os.environ, "NO_OWN_METRICS": _NO_OWN_METRICS, **(environment or {})}
        self.log = directory / "otelcol.log"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.log.parent, env=self._environment, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 60
        while "Everything is ready" not in self.log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop(signal.SIGKILL)
                raise RuntimeError(f"The Collector did not start:\n{self.log.read_text()}")
            time.sleep(0.05)

    def stop(self, sig=signal.SIGTERM, seconds=60):
        self.process.send_signal(sig)
        self.process.wait(seconds)
