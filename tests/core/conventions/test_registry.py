"""Which attributes are stored when `redaction.store_content` is false."""

import pytest

from fleetlens_core.conventions.registry import attributes_without_content
from fleetlens_core.settings import Settings


def is_kept(key, **attribute_settings):
    patterns = attributes_without_content(Settings(attributes=attribute_settings))
    return key in patterns or any(each.endswith("*") and key.startswith(each[:-1]) for each in patterns)


@pytest.mark.parametrize(
    "key",
    [
        "gen_ai.operation.name",
        "gen_ai.output.type",
        "gen_ai.prompt.version",
        "llm.token_count.prompt",
        "ai.toolCall.name",
        "langfuse.observation.usage_details",
        "traceloop.prompt.version",
        "service.name",
    ],
)
def test_names_ids_and_counts_are_kept(key):
    assert is_kept(key)


@pytest.mark.parametrize(
    "key",
    [
        "gen_ai.input.messages",
        "gen_ai.prompt.0.content",
        "gen_ai.completion.0.finish_reason",
        "gen_ai.openai.request.response_format",
        "error.message",
        "llm.invocation_parameters",
        "metadata",
        "ai.response.providerMetadata",
        "langfuse.observation.status_message",
    ],
)
def test_attributes_that_may_hold_content_are_not_kept(key):
    assert not is_kept(key)


def test_a_users_own_attributes_are_not_kept_because_they_may_hold_content():
    own = {"kinds": {"my.query": {"ping": "tool"}}, "agent": "input.value", "model": "my.*"}
    assert not any(is_kept(key, **own) for key in ("my.query", "input.value", "my.prompt"))
