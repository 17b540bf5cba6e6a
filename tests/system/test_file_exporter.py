"""`analyze` reads whatever the real Collector's file exporter writes."""

import httpx
import pytest

from fleetlens.replay.files import read_paths
from fleetlens_collector.record import Signal
from fleetlens_core.settings.intake import LimitSettings
from testkit.otelcol import Otelcol, free_ports
from testkit.traces import Trace
from tests.support.requests import logs_request, rich_request, spans_in

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]


def test_every_format_and_compression_of_the_file_exporter_is_read(tmp_path):
    (port,) = free_ports(1)
    exporters = {
        f"file/{form}{compression}": {
            "path": str(tmp_path / f"{form}{compression}"),
            "format": form,
            "compression": compression,
        }
        for form in ("json", "proto")
        for compression in ("", "zstd")
    }
    pipeline = {"receivers": ["otlp"], "exporters": list(exporters)}
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "exporters": exporters,
        "service": {"pipelines": {"traces": pipeline, "logs": dict(pipeline)}},
    }
    sent = [("traces", rich_request()), ("logs", logs_request(Trace(), "event")), ("traces", rich_request())]
    with Otelcol(tmp_path / "collector", config) as collector, httpx.Client(trust_env=False) as client:
        for signal, request in sent:
            url, headers = f"http://127.0.0.1:{port}/v1/{signal}", {"content-type": "application/x-protobuf"}
            client.post(url, content=request.SerializeToString(), headers=headers).raise_for_status()
        collector.stop()

    for exporter in exporters.values():
        path = tmp_path / exporter["path"]
        read = list(read_paths([path], LimitSettings(), warn=pytest.fail, progress=lambda done, total: None))
        assert [(signal, parsed.items) for signal, parsed in read] == [
            ("traces", 3),
            ("logs", 1),
            ("traces", 3),
        ]
        for (signal, parsed), (_, request) in zip(read, sent, strict=True):
            if signal is Signal.TRACES:
                for span in spans_in(request):
                    span.status.SetInParent()  # the Collector writes an empty status
                assert spans_in(parsed.payload) == spans_in(request)
