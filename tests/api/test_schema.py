"""Generated requests, valid and not, to every operation that the app has."""

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from testkit.api import api_client
from testkit.traces import Trace

EXAMPLES = 12
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


def fill(fleet, api):
    """Returns a real value for each kind of id, since generated ones find nothing."""
    looping = Trace()
    for _ in range(10):
        looping.llm().tool("search", {"q": "returns"}, "nothing found")
    odd = Trace().llm(attributes={"nan": float("nan"), "raw": b"\xff"}, parent="ab" * 8, error="boom")
    fleet.send(looping, odd, Trace().llm().root(scores={"quality": 0.2}))
    fleet.advance(60, every=20)
    return {
        "trace_id": looping.id,
        "finding_id": api.get("/api/v1/findings").json()["items"][0]["id"],
        "incident_id": api.get("/api/v1/incidents").json()["items"][0]["id"],
    }


def test_no_request_causes_a_server_error_or_a_departure_from_the_schema(open_fleet):
    fleet = open_fleet(access={"allowed_hosts": ["testserver"]})
    api = api_client(fleet)
    real = fill(fleet, api)
    schema = schemathesis.openapi.from_asgi("/openapi.json", api.app)
    answered = set()

    def fuzz(operation):
        @seed(1)
        @settings(
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(
            st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]), st.booleans()
        )
        def send(case, keep_generated_ids):
            if not keep_generated_ids:
                case.path_parameters.update({k: v for k, v in real.items() if k in case.path_parameters})
            if case.call_and_validate(checks=CHECKS).status_code == 200:
                answered.add(operation.path)

        send()

    for operation in schema.get_all_operations():
        fuzz(operation.ok())
    assert answered >= {"/api/v1/runs", "/api/v1/runs/{trace_id}", "/api/v1/traces/{trace_id}"}
