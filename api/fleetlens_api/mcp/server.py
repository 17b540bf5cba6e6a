"""Serves the tools over streamable HTTP. No session is kept, so any replica can answer any request."""

import inspect
from importlib.metadata import version
from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations
from starlette import types as asgi

from fleetlens_api.mcp.replies import NOTICE
from fleetlens_api.mcp.tools import TOOLS

_INSTRUCTIONS = (
    "Fleetlens watches a fleet of AI agents through their traces. To find what is wrong, call `incidents`,"
    " then `explanation` for the first one, then `transcript` for an example run. " + NOTICE
)
_READ_ONLY = ToolAnnotations(read_only_hint=True, open_world_hint=False)
# `AccessMiddleware` checks the Host and Origin headers, against `access.allowed_hosts`.
_CHECKED_ALREADY = TransportSecuritySettings(enable_dns_rebinding_protection=False)


class _Server(MCPServer[None]):
    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[None, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """The SDK ignores an unknown argument, so a misspelt filter would seem to match every run."""
        for tool in await self.list_tools():
            known = tool.input_schema["properties"]
            if tool.name == name and (unknown := sorted(arguments.keys() - known)):
                raise ToolError(f"{name} has no argument {unknown[0][:80]!r}. Use {', '.join(known)}.")
        return await super().call_tool(name, arguments, context)


def _build() -> _Server:
    server = _Server(
        "fleetlens",
        version=version("fleetlens"),
        instructions=_INSTRUCTIONS,
        log_level=None,
        subscriptions=False,
    )
    # If a global OpenTelemetry provider is set, the SDK would trace itself, perhaps into this same process.
    server.middleware[:] = [each for each in server.middleware if "Telemetry" not in type(each).__name__]
    for tool in TOOLS:
        server.add_tool(
            tool, description=inspect.getdoc(tool), annotations=_READ_ONLY, structured_output=False
        )
    return server


_SERVER = _build()


async def answer(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
    """The API port has no start-up hook to run the SDK's manager in, so each request gets its own."""
    _SERVER.streamable_http_app(json_response=True, stateless_http=True, transport_security=_CHECKED_ALREADY)
    manager = _SERVER.session_manager
    async with manager.run():
        await manager.handle_request(scope, receive, send)
