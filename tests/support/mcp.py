"""Calls `/mcp` with the official client."""

import asyncio
import json

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


def with_client(server, use, *, token=None, mode="auto"):
    """`server` is a URL, or an `api_client`. Return the result of `await use(client)`."""
    is_url = isinstance(server, str)
    transport = None if is_url else httpx2.ASGITransport(server.app)
    headers = {"Authorization": f"Bearer {token}"} if token else {}

    async def connect():
        url = f"{server if is_url else 'http://localhost'}/mcp"
        async with (
            httpx2.AsyncClient(transport=transport, headers=headers, timeout=60, trust_env=False) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            return await use(client)

    return asyncio.run(connect())


def call_tool(server, name, /, **arguments):
    """Return a tool's JSON, or the text of its error."""
    result = with_client(server, lambda client: client.call_tool(name, arguments))
    (content,) = result.content
    return content.text if result.is_error else json.loads(content.text)
