"""The MCP server at `/mcp`, through which a coding agent reads what Fleetlens knows.

1. `tools.py`: the tools. Each calls a service, and none changes anything.
2. `replies.py`: fits a result into a model's context, and marks the text that came from spans.
3. `server.py`: gives the tools to the official SDK.

This file has the endpoint. `AccessMiddleware` has checked the token and the host before a request reaches it.
"""

from importlib import import_module

from fastapi.concurrency import run_in_threadpool
from starlette import types as asgi


class Endpoint:
    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        # The SDK takes most of a second to import, which neither start-up nor other requests should wait for.
        server = await run_in_threadpool(import_module, "fleetlens_api.mcp.server")
        await server.answer(scope, receive, send)
