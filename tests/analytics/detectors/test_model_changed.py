from testkit.traces import Trace
from tests.support.steps import assessed

OLD, NEW = "gpt-4o-2024-05-13", "gpt-4o-2024-08-06"


def served(*names, key="gen_ai.response.model", trace=None, **call):
    trace = trace or Trace()
    for number, name in enumerate(names, 1):
        trace.llm(1000 * number, attributes={key: name}, **call)
    return trace


def test_a_changed_response_model_is_found_once_and_marks_the_run():
    trace = served(OLD, OLD, NEW, OLD, NEW)
    run, (finding,) = assessed(trace, "model_changed")
    assert finding.span_id == trace.spans[2].span_id.hex()
    assert (finding.evidence["before"], finding.evidence["after"]) == (OLD, NEW)
    assert run.measures["model_changed"] == 1


def test_a_changed_checkpoint_is_found():
    _, (finding,) = assessed(
        served("step-100", "step-200", key="model.checkpoint", model="policy"), "model_changed"
    )
    assert (finding.evidence["field"], finding.subject) == ("checkpoint", "policy")


def test_a_fallback_a_router_an_alias_and_another_thread_are_not_changes():
    for trace in (
        served("gpt-4o-mini-2024-07-18", model="gpt-4o-mini", trace=served(OLD)),
        served(OLD, "claude-sonnet-4-5", model="openrouter/auto"),
        served("gpt-4o", NEW, "gpt-4o", NEW),
        served(NEW, NEW, parent="aa" * 8, trace=served(OLD, OLD)),
    ):
        run, findings = assessed(trace, "model_changed")
        assert not findings
        assert "model_changed" not in run.measures


def test_calls_without_a_response_model_are_a_gap():
    assert "no_response_model" in assessed(served(None, None), "model_changed")[0].gaps
    assert "no_response_model" not in assessed(served(OLD, OLD), "model_changed")[0].gaps
