"""What LiteLLM's OpenTelemetry callback writes besides the GenAI conventions."""

from fleetlens_core.conventions.convention import Convention, Fact

CONVENTION = Convention(
    name="litellm",
    kinds={},
    facts={Fact.STATED_COST: ("litellm.cost.total", "gen_ai.cost.total_cost")},
    metadata=("metadata.",),
    usage_attributes=("metadata.usage_object", "hidden_params"),
)
