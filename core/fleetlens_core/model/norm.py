"""An agent's usual number of calls, tokens, cost and duration."""

import msgspec

NORMS = "norms"
"""The topic under which each agent's `Norm` is learned."""


class Quantiles(msgspec.Struct, kw_only=True):
    p50: float
    p90: float
    p99: float


class Norm(msgspec.Struct, kw_only=True):
    """Measured on the agent's recent complete runs that did not loop. A figure that too few have is None."""

    runs: int
    llm_calls: Quantiles | None = None
    tool_calls: Quantiles | None = None
    tokens: Quantiles | None = None
    cost_usd: Quantiles | None = None
    seconds: Quantiles | None = None
