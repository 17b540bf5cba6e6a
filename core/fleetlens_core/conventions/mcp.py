"""OpenTelemetry's conventions for the Model Context Protocol, on a client's or a server's spans."""

from fleetlens_core.conventions.convention import Convention, Fact
from fleetlens_core.model.step import StepKind

TOOL_CALL = "tools/call"

CONVENTION = Convention(
    name="mcp",
    kinds={"mcp.method.name": {TOOL_CALL: StepKind.TOOL}},
    # `mcp.session.id` is not a session. It names a connection, which many conversations may share.
    facts={Fact.TOOL: ("mcp.tool.name",)},
)
