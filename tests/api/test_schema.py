"""The OpenAPI document, and whether the app's responses conform to it."""

import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from fleetlens_api.models.findings import FindingQuery
from fleetlens_api.models.incidents import IncidentQuery
from fleetlens_core.model.kinds import FINDING_KINDS, Kind
from testkit.api import api_client
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker", "incidents")

EXAMPLES = 12
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture
def served(open_fleet):
    """The app's schema, and an existing id of each type, because generated ids would match nothing."""
    fleet = open_fleet(access={"allowed_hosts": ["testserver"]})
    api = api_client(fleet)
    looping = Trace()
    for _ in range(10):
        looping.llm().tool("search", {"q": "returns"}, "nothing found")
    odd = Trace().llm(attributes={"nan": float("nan"), "raw": b"\xff"}, parent="ab" * 8, error="boom")
    fleet.send(looping, odd, Trace().llm().root(scores={"quality": 0.2}))
    fleet.advance(60, every=30)
    return schemathesis.openapi.from_asgi("/openapi.json", api.app), {
        "trace_id": looping.id,
        "finding_id": api.get("/api/v1/findings").json()["items"][0]["id"],
        "incident_id": api.get("/api/v1/incidents").json()["items"][0]["id"],
    }


def test_the_two_lists_of_kinds_come_from_the_kind_enum(api):
    schemas = api.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["FindingKind"]["enum"] == list(FINDING_KINDS)
    assert schemas["IncidentKind"]["enum"] == list(Kind)
    assert FindingQuery(kind=["loop"]).kind[0] is IncidentQuery(kind=["loop"]).kind[0] is Kind.LOOP


def test_each_read_route_answers_as_the_schema_says(served):
    schema, real = served
    answered = set()
    for result in schema.get_all_operations():
        operation = result.ok()
        if operation.method.upper() == "GET":
            ids = {name: real.get(name, "a" * 32) for name in re.findall(r"{(.*?)}", operation.path)}
            if operation.Case(path_parameters=ids).call_and_validate(checks=CHECKS).status_code == 200:
                answered.add(operation.path)
    assert answered >= {"/api/v1/runs", "/api/v1/traces/{trace_id}", "/api/v1/incidents/{incident_id}"}


@pytest.mark.system
def test_no_generated_request_causes_a_server_error_or_a_response_outside_the_schema(served):
    schema, real = served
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
