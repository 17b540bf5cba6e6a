"""The real `fleetlens` command, in a process of its own."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

COMMAND = [sys.executable, "-m", "fleetlens"]
FREE_PORTS = ["--port", "0", "--otlp-grpc-port", "0", "--otlp-http-port", "0"]


def fleetlens(*arguments, stdin=None, env=None, timeout=240):
    """Run a command to its end. `stdin` is bytes; `stdout` and `stderr` come back as text."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin or b"",
        capture_output=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def eventually(probe, *, seconds=90, every=0.25):
    """The first true result of `probe`. The limit only stops a hang; it is no measure of speed."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(every)
    return result


class Server:
    """`with Server(tmp_path, {"sampling": {"settle": "1s"}}) as server:`

    It has `url`, `grpc_url`, `http_url`, `api` (an HTTP client), `process` and `log`. After `stop` or
    `kill`, `start` brings it back on the same data and the same ports.
    """

    def __init__(self, directory, settings=None, *, arguments=(), env=None, command="serve"):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.data_dir = Path((settings or {}).get("data_dir", self.directory / "data"))
        self.config = self.directory / "fleetlens.yaml"
        self.config.write_text(json.dumps(settings or {}, default=str))
        self._arguments = [command, "--config", self.config, "--data-dir", self.data_dir, *arguments]
        self._ports = FREE_PORTS
        self._env = {**os.environ, **(env or {})}
        self._log = self.directory / "fleetlens.log"
        self.process = self.api = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        with self._log.open("a") as log:
            seen = log.tell()
            command = [*COMMAND, *map(str, self._arguments), *self._ports]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env)

        def banner():
            assert self.process.poll() is None, self.log
            return re.search(
                r"Fleetlens is running.*?\n\n", self._log.read_bytes()[seen:].decode(), re.DOTALL
            )

        try:
            text = eventually(banner, every=0.05).group()
        except BaseException:
            self.kill()
            raise
        urls = dict(re.findall(r"^  (\S+)[^:\n]* (https?://\S+)$", text, re.MULTILINE))
        self.url = urls.get("Pages") or urls["Health"]
        self.grpc_url, self.http_url = urls.get("OTLP/gRPC"), urls.get("OTLP/HTTP")
        ports = [url.rsplit(":", 1)[1] if url else "0" for url in (self.url, self.grpc_url, self.http_url)]
        self._ports = [part for pair in zip(FREE_PORTS[::2], ports, strict=True) for part in pair]
        self.api = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        return self

    def stop(self, sig=signal.SIGTERM):
        """Ask it to stop, and give its exit code."""
        if self.api:
            self.api.close()
        self.process.send_signal(sig)
        return self.process.wait(120)

    def kill(self):
        self.stop(signal.SIGKILL)

    def send(self, item, headers=None):
        """Post a `Trace`, an OTLP trace request, or its protobuf or JSON bytes."""
        message = item.request() if hasattr(item, "request") else item
        body = message if isinstance(message, bytes) else message.SerializeToString()
        kind = "application/json" if body.startswith(b"{") else "application/x-protobuf"
        headers = {"Content-Type": kind, **(headers or {})}
        return self.api.post(f"{self.http_url}/v1/traces", content=body, headers=headers).raise_for_status()

    def run(self, trace, **wanted):
        """Wait until the API has the run, with the given field values."""
        path = f"/api/v1/runs/{getattr(trace, 'id', trace)}"

        def probe():
            reply = self.api.get(path)
            return reply.status_code == 200 and wanted.items() <= reply.json().items() and reply.json()

        return eventually(probe)
