from testkit.traces import Trace

OLD, NEW = "gpt-4o-2024-05-13", "gpt-4o-2024-08-06"


def served(*names, key="gen_ai.response.model", trace=None, **call):
    trace = trace or Trace()
    for number, name in enumerate(names, 1):
        trace.llm(1000 * number, attributes={key: name}, **call)
    return trace


def test_a_swap_of_the_response_model_or_the_checkpoint_is_found_once_and_marks_the_run(fleet):
    swapped = served(OLD, OLD, NEW, OLD, NEW)
    reloaded = served("step-100", "step-200", key="model.checkpoint", model="policy")
    fleet.send(swapped, reloaded)
    found = {each.trace_id: each for each in fleet.findings("model_changed")}
    assert len(fleet.findings("model_changed")) == 2
    assert found[swapped.id].span_id == swapped.spans[2].span_id.hex()
    assert (found[swapped.id].evidence["before"], found[swapped.id].evidence["after"]) == (OLD, NEW)
    assert (found[reloaded.id].evidence["field"], found[reloaded.id].subject) == ("checkpoint", "policy")
    assert fleet.run(swapped).measures["model_changed"] == 1


def test_a_fallback_a_router_an_echoed_alias_and_another_thread_are_no_swap(fleet):
    alike = [
        served("gpt-4o-mini-2024-07-18", model="gpt-4o-mini", trace=served(OLD)),
        served(OLD, "claude-sonnet-4-5", model="openrouter/auto"),
        served("gpt-4o", NEW, "gpt-4o", NEW),
        served(NEW, NEW, parent="aa" * 8, trace=served(OLD, OLD)),
    ]
    fleet.send(*alike)
    assert not fleet.findings("model_changed")
    assert not any("model_changed" in fleet.run(trace).measures for trace in alike)


def test_calls_that_do_not_say_what_served_them_are_a_gap(fleet):
    silent, telling = served(None, None), served(OLD, OLD)
    fleet.send(silent, telling)
    assert "no_response_model" in fleet.run(silent).gaps
    assert "no_response_model" not in fleet.run(telling).gaps
