from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import pytest

from fleetlens_collector.service import Collector
from fleetlens_collector.spool import segment
from fleetlens_core.clock import WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_METHODS = {"traces": "trace.v1.Trace", "logs": "logs.v1.Logs", "metrics": "metrics.v1.Metrics"}


class RunningReceivers:
    """A collector whose job never runs, so that everything it has accepted is still in the spool."""

    def __init__(self, stack, settings, close, in_process):
        self.settings = settings
        self.collector = Collector(settings, Store(settings, WallClock()), in_process=in_process)
        self.collector.start()
        stack.callback(lambda: close(self.collector))
        url = f"http://127.0.0.1:{self.collector.http_port}"
        self.http = stack.enter_context(httpx.Client(base_url=url, verify=False, trust_env=False, timeout=30))
        self.target = f"127.0.0.1:{self.collector.grpc_port}"
        self._stack = stack

    def post(self, body, signal="traces", **headers):
        headers = {"content_type": "application/x-protobuf", **headers}
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.http.post(f"/v1/{signal}", content=body, headers=headers)

    def method(self, signal="traces", credentials=None, options=()):
        options = [("grpc.enable_http_proxy", 0), *options]
        if credentials:
            channel = grpc.secure_channel(self.target, credentials, options)
        else:
            channel = grpc.insecure_channel(self.target, options)
        self._stack.enter_context(channel)
        return channel.unary_unary(f"/opentelemetry.proto.collector.{_METHODS[signal]}Service/Export")

    def refusal(self, body, signal="traces", *, credentials=None, options=(), **call):
        with pytest.raises(grpc.RpcError) as caught:
            self.method(signal, credentials, options)(body, timeout=30, **call)
        return caught.value

    def spooled(self):
        paths = sorted((self.settings.data_dir / "spool").glob("*.spool"))
        return [record for path in paths for record in segment.decode(path.read_bytes()).records]


@pytest.fixture(scope="module")
def close_in_background():
    """Closing a collector is mostly waiting, so the next test starts meanwhile."""
    closing = []
    with ThreadPoolExecutor(8) as threads:
        yield lambda collector: closing.append(threads.submit(collector.close))
    for each in closing:
        each.result()


@pytest.fixture
def open_receivers(tmp_path, close_in_background):
    with ExitStack() as stack:
        defaults = {"data_dir": tmp_path, "otlp_grpc_port": 0, "otlp_http_port": 0}
        yield lambda in_process=True, **values: RunningReceivers(
            stack, Settings.model_validate({**defaults, **values}), close_in_background, in_process
        )


@pytest.fixture
def receivers(open_receivers):
    return open_receivers()
