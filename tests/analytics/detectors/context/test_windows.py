import pytest

from fleetlens_analytics.baselines.model_limits import LIMITS, StatedLimit
from fleetlens_analytics.detectors.context.windows import stated_limit, window_for
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings


def limit(model, *, served=1000, models=None, stated=None, **fields):
    call = Step(trace_id="t", span_id="s", model=model, input_tokens=served, **fields)
    learned = Learned({(LIMITS, model): stated} if stated else {})
    window = window_for(call, served, Settings.model_validate({"models": models or {}}), learned)
    return window and window.input_limit(call)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("gpt-4o", 128_000),
        ("openai/gpt-4o", 128_000),
        ("gpt-4o-2024-08-06", 128_000),
        ("ft:gpt-4o-mini-2024-07-18:acme::abc", 128_000),
        ("gpt-5", 272_000),
        ("gpt-5.5", 872_000),
        ("gpt-6-sol", 922_000),
        ("gpt-5.3-chat-latest", 128_000),
        ("gpt-4.1", 1_000_000),
        ("claude-sonnet-4-5-20250929", 200_000),
        ("us.anthropic.claude-3-5-sonnet-20241022-v2:0", 200_000),
        ("gemini-2.5-pro", 1_048_576),
        ("google/gemini-3-pro-preview", 1_048_576),
        ("our-own-model", None),
        ("", None),
    ],
)
def test_a_model_has_its_real_input_limit_or_none(model, expected):
    assert limit(model, provider="some-framework") == expected


def test_reserved_output_comes_off_a_shared_window_only():
    assert limit("gpt-4o", max_output_tokens=16_000) == 112_000
    assert limit("gpt-5", max_output_tokens=16_000) == 272_000
    assert limit("gemini-2.5-pro", max_output_tokens=16_000) == 1_048_576


def test_a_reserve_that_the_provider_ignored_is_ignored():
    assert limit("gpt-4o", served=120_000, max_output_tokens=16_000) == 128_000


def test_an_override_covers_prefixed_and_dated_names_and_beats_what_was_learned():
    models, stated = {"gpt-4o": {"context_window": 32_768}}, StatedLimit(reports={1: 9000, 2: 9000, 3: 9000})
    assert limit("openai/gpt-4o-2024-08-06", models=models, stated=stated) == 32_768


def test_a_served_prompt_disproves_a_smaller_window():
    assert limit("claude-sonnet-4-5", served=400_000) is None
    assert limit("gpt-4o", served=50_000, stated=StatedLimit(reports={1: 9000, 2: 9000, 3: 9000})) == 128_000


def test_it_takes_three_runs_to_overrule_the_catalogue():
    assert limit("gpt-4o", stated=StatedLimit(reports={1: 9000, 2: 9000})) == 128_000
    assert limit("gpt-4o", stated=StatedLimit(reports={1: 9000, 2: 9000, 3: 4096, 4: 9000})) == 9000


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("This model's maximum context length is 128000 tokens. However, you requested 130000", 128_000),
        ("prompt is too long: 210000 tokens > 200000 maximum", 200_000),
        ("input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000", 200_000),
        (
            "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
            1_048_576,
        ),
        ("Input tokens exceed the configured limit of 272,000 tokens.", 272_000),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context length", 32_768),
        ("Cannot truncate prompt with n_keep (9120) >= n_ctx (8192)", 8192),
        ("Trying to keep 9120 tokens, but the model is loaded with context length of only 8192 tokens", 8192),
        ("Your request exceeded model token limit: 262144 (requested: 265424)", 262_144),
        ("`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 9000", 8192),
        ("request (9000 tokens) exceeds the available context size (8192 tokens)", 8192),
        ("max_tokens: 4096 is too large. The maximum context length is 8192 tokens", 8192),
        ("prompt too long; exceeded max context length by 1500 tokens", None),
        ("Input is too long for requested model.", None),
        ("maximum context length is 0000 tokens", None),
        (f"maximum context length is {'9' * 30} tokens", None),
    ],
)
def test_the_limit_is_read_from_an_error_that_states_it(message, expected):
    assert stated_limit(message) == expected
