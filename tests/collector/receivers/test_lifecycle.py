import socket

import grpc
import pytest

from fleetlens_core.errors import FleetlensError
from testkit.traces import Trace
from tests.support.requests import rich_request

BODY = rich_request().SerializeToString()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_taken_port_names_its_flag_even_if_its_owner_would_share_it(open_receivers, protocol):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner:
        port = owner.getsockname()[1]
        with pytest.raises(FleetlensError, match=f"Port {port} .* in use .*--otlp-{protocol}-port"):
            open_receivers(**{f"otlp_{protocol}_port": port})
    assert open_receivers(**{f"otlp_{protocol}_port": port}).collector.ready()


def test_a_stop_under_load_acknowledges_only_calls_that_are_in_the_spool(receivers):
    export = receivers.method()
    calls = [export.future(BODY, timeout=30) for _ in range(120)]
    calls[0].result()
    receivers.collector.stop()
    codes = [call.code() for call in calls]
    assert set(codes) <= {grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE}
    assert len(receivers.spooled()) >= codes.count(grpc.StatusCode.OK)
    assert not receivers.collector.ready()


def test_with_no_content_stored_none_reaches_the_spool(open_receivers):
    receivers = open_receivers(redaction={"store_content": False})
    body = Trace().tool("search", {"q": "confidential"}, "confidential").root().request().SerializeToString()
    assert receivers.post(body).status_code == 200
    (record,) = receivers.spooled()
    assert (record.items, record.payload) == (2, b"")
    assert b"confidential" not in record.derived
