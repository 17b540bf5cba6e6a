import pytest

from testkit.server import Server
from testkit.traces import Trace

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


def test_a_trace_of_100_000_spans_is_summarised_and_served_in_pages_while_others_flow(tmp_path):
    large = Trace()
    for page in range(49_999):
        large.llm(100, seconds=0.001).tool("read", {"page": page}, f"page {page}", seconds=0.001)
    large.llm(100).root()

    with Server(tmp_path, {"sampling": {"settle": "1s"}}) as server:
        for start in range(0, 100_000, 10_000):
            server.send(large.request(large.spans[start : start + 10_000]))
            small = Trace("other").llm().root()
            server.send(small)
            server.run(small, spans=2)
        server.run(large, state="complete", spans=100_000, llm_calls=50_000, input_tokens=5_000_000)

        params, served = {}, []
        while params.get("cursor", "") is not None:
            page = server.api.get(f"/api/v1/traces/{large.id}", params=params).raise_for_status().json()
            assert (page["total_spans"], page["missing_parents"]) == (100_000, [])
            served += [span["span_id"] for span in page["spans"]]
            params["cursor"] = page["next"]
    assert served == sorted(span.span_id.hex() for span in large.spans)
