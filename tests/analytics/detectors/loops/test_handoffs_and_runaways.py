from fleetlens_core.model.norm import Norm, Quantiles
from testkit.traces import Trace
from tests.support.loops import calling, ever_confirmed, ever_flagged, judged, prose, say

FEW = Quantiles(p50=3, p90=4, p99=5)
NORM = Norm(runs=200, llm_calls=FEW, tool_calls=FEW, tokens=Quantiles(p50=3e4, p90=6e4, p99=1e5))


def patterns(trace, **options):
    return [finding.evidence["pattern"] for finding in judged(trace, **options).findings]


def handoffs(count):
    return [(f"transfer_to_{('billing', 'triage')[n % 2]}", {"why": prose(n, 5)}, "ok") for n in range(count)]


def test_handing_back_and_forth_is_a_loop_whatever_the_excuses():
    assert patterns(calling(handoffs(6))) == ["handoff"]
    assert patterns(calling((tool,) for tool, _, _ in handoffs(6))) == ["handoff"]
    assert not patterns(calling(handoffs(4)))
    assert ever_confirmed(calling(handoffs(12)))


def test_handoffs_made_only_in_words_are_a_loop():
    trace = Trace()
    for n in range(6):
        say(trace, ("triage", "billing")[n % 2], f"{prose(n, 5)}. I am passing you back to my colleague.")
    assert patterns(trace) == ["handoff"]


def test_a_supervisor_whose_workers_work_is_not_a_loop():
    with_tools = calling(call for n, h in enumerate(handoffs(12)) for call in (h, ("fix", {"n": n}, "ok")))
    with_text = Trace()
    for n, handoff in enumerate(handoffs(12)):
        calling([handoff], with_text).llm(text=prose(n))
    assert not ever_flagged(with_tools)
    assert not ever_flagged(with_text)


def test_without_content_a_repeated_tool_needs_a_norm_or_a_step_limit():
    def trace():
        return calling([("lookup",)] * 12)

    assert not patterns(trace().root())
    assert not patterns(trace(), norm=Norm(runs=200, tool_calls=Quantiles(p50=5, p90=12, p99=14)))
    for assessment in (judged(trace(), norm=NORM), judged(trace().root(error="Max turns (12) exceeded"))):
        (finding,) = assessment.findings
        assert (finding.evidence["pattern"], finding.confidence) == ("structure", "low")


def test_a_shape_that_repeats_until_the_step_limit_is_a_loop_even_if_each_result_is_new():
    def trace():
        return calling((("search", "read")[n % 2], {"n": n}, prose(n)) for n in range(12))

    assessment = judged(trace().root(error="Max turns (12) exceeded"))
    assert [finding.subject for finding in assessment.findings] == ["read + search"]
    assert assessment.measures["looped"] == 1
    assert not patterns(trace().root(error="Connection reset"), norm=NORM)


def test_a_run_far_beyond_its_agents_usual_is_a_runaway_without_any_pattern():
    trace = calling((f"tool{n}", {"n": n}, f"result {n}") for n in range(30))
    (finding,) = judged(trace, norm=NORM).findings
    assert finding.summary == "The run has used 30 model calls; 99% of this agent's runs use at most 5."
    assert finding.detected_at == trace.spans[40].end_time_unix_nano
    assert finding.evidence["wasted_tokens"] == 25 * 1020
    assert judged(trace, norm=NORM).measures["looped"] == 0
    assert not patterns(trace)


def test_a_few_huge_calls_are_a_runaway():
    assert patterns(Trace().llm(120_000).llm(120_000).llm(120_000), norm=NORM) == ["runaway"]


def test_polling_within_its_budget_is_not_a_runaway():
    assert not patterns(calling([("job", {"id": 1}, "pending")] * 40).llm().root(), norm=NORM)


def test_a_runaway_that_turns_out_to_be_a_loop_stays_one_finding():
    calls = [(f"tool{n}", {"n": n}, "fine") for n in range(22)] + [("look", {"n": 0}, "nothing")] * 12
    revisions = ever_flagged(calling(calls), norm=NORM)
    assert len({(f.id, f.detected_at) for findings in revisions for f in findings}) == 1
    assert revisions[-1][0].evidence["pattern"] == "repeat"
