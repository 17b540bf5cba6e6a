import pytest

from fleetlens_collector.loader import Loader
from tests.support.api import api_client
from tests.support.traces import Trace

pytestmark = pytest.mark.system


def test_a_trace_of_100_000_spans_is_served_in_pages(fleet):
    trace = Trace()
    for _ in range(99_999):
        trace.span("work", seconds=0.001)
    Loader(fleet.settings, fleet.store).load("1", [fleet.record(trace.root())])
    api, params, served = api_client(fleet), {}, []
    while params.get("cursor", "") is not None:
        body = api.get(f"/api/v1/traces/{trace.id}", params=params).json()
        assert (body["total_spans"], body["missing_parents"]) == (100_000, [])
        served += [span["span_id"] for span in body["spans"]]
        params["cursor"] = body["next"]
    assert served == sorted(span.span_id.hex() for span in trace.spans)
