"""What is usual for an agent."""

import msgspec

NORMS = "norms"
"""The topic under which each agent's `Norm` is learned."""


class Quantiles(msgspec.Struct, kw_only=True):
    p50: float
    p90: float
    p99: float


class Norm(msgspec.Struct, kw_only=True):
    """From the agent's recent finished runs that did not loop. None where too few showed the figure."""

    runs: int
    llm_calls: Quantiles | None = None
    tool_calls: Quantiles | None = None
    tokens: Quantiles | None = None
    cost_usd: Quantiles | None = None
    seconds: Quantiles | None = None
