"""Calls every route, page and MCP tool that the app has, with the values of one of the two teams.

A route with a parameter or a body that is not listed here fails the walk, until it is added.
"""

import json
import re
from dataclasses import dataclass
from functools import cache
from itertools import product

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from fleetlens_api.access import MCP_PATH
from tests.support.mcp import with_client

# In these, `{team}` stands for a team's name, and `{trace_id}` and the like for one of its ids.
_REQUIRED = {
    "agent": "{team}-agent",
    "baseline": "prompt_version={team}-v1",
    "candidate": "prompt_version={team}-v2",
    "session_id": "{session_id}",
    "name": "pages.css",
}
_QUERIES = {
    "/runs": ["", "pinned=true"],
    "/api/v1/runs": ["limit=1000", "q=needle", "q={trace_id}", "session_id={session_id}"],
    "/api/v1/incidents": ["status=open"],
    "/api/v1/cohorts": ["metric=score:success&by=tenant", "metric=tokens&by=model&by=prompt_version"],
    "/api/v1/deliveries": ["", "incident_id={incident_id}"],
    "/api/v1/prompt-variants": ["", "agent=helpdesk"],
    "/prompts": ["", "agent=helpdesk"],
    "/cohorts": ["by=tenant&across=model"],
    "/cohorts/compare": ["baseline=prompt_version%3D{team}-v1&candidate=prompt_version%3D{team}-v2"],
    "/conversation": ["run={trace_id}"],
}
_NOTE = {"note": "A note by {team}."}
_BODIES = {
    "/api/v1/scores": [{"trace_id": "{trace_id}", "name": "{team}_late", "value": 1}],
    "/api/v1/runs/{trace_id}/score": [{"label": "good"}],
    "/runs/{trace_id}/score": [{"label": "good"}, {"label": "a mistake"}],
    "/api/v1/verdicts": [{"trace_ids": ["{trace_id}"]}],
    "/api/v1/silences": [{"duration": "1h", "agent": "{team}-agent"}],
    "/api/v1/incidents/{incident_id}/silence": [{"duration": "1h"}],
    "/api/v1/incidents/{incident_id}/note": [_NOTE],
    "/incidents/{incident_id}": [{"action": "note", **_NOTE}, {"action": "a mistake"}],
    "/api/v1/erasures": [{"user_id": "{team}-nobody"}],
    "/sign-in": [{"token": "wrong"}],
}
_TOOLS = {
    "incidents": [{}],
    "explanation": [{"incident_id": "{incident_id}"}],
    "search": [{"q": "needle"}],
    "transcript": [{"trace_id": "{trace_id}"}],
    "cohorts": [{"by": ["tenant"]}],
    "compare": [{"baseline": [_REQUIRED["baseline"]], "candidate": [_REQUIRED["candidate"]]}],
    "coverage": [{}],
}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Reply:
    route: str
    """Such as `GET /runs/{trace_id}`."""
    request: str
    status: int
    text: str


def routes(api):
    """Reads go first, since a write may end an incident."""
    found = [
        (method, each) for each in iter_route_contexts(api.app.routes) for method in sorted(each.methods)
    ]
    return sorted((each for each in found if each[1].path != MCP_PATH), key=lambda each: each[0] != "GET")


def walk(api, token, values, *, only_with=(), paths=None):
    """Yield the replies. `values` has a list for each placeholder.

    With `only_with`, make only the requests that have one of those placeholders. With `paths`, call only
    those routes, and the tools.
    """

    def filled(template):
        text = json.dumps(template)
        names = sorted(set(_PLACEHOLDER.findall(text)))
        if only_with and not set(only_with).intersection(names):
            return
        for chosen in product(*(values[name] for name in names)):
            given = dict(zip(names, chosen, strict=True))
            yield json.loads(_PLACEHOLDER.sub(lambda match, given=given: given[match[1]], text))

    async def use_tools(client):
        replies = []
        for tool in (await client.list_tools()).tools:
            for arguments in (each for template in _TOOLS[tool.name] for each in filled(template)):
                result = await client.call_tool(tool.name, arguments)
                status = 400 if result.is_error else 200
                replies.append(
                    Reply(f"tool {tool.name}", json.dumps(arguments), status, result.content[0].text)
                )
        return replies

    yield from with_client(api, use_tools, token=token)
    headers = {"Authorization": f"Bearer {token}", "Accept": "text/html"}
    for method, route in routes(api):
        if paths and route.path not in paths:
            continue
        for url, body in (each for template in _requests(method, route) for each in filled(template)):
            sent = {"json" if url.startswith("/api/") else "data": body}
            reply = api.request(method, url, headers=headers, follow_redirects=False, **sent)
            text = reply.text + reply.headers.get("fleetlens-bad-runs", "")
            yield Reply(f"{method} {route.path}", f"{url} {json.dumps(body)}", reply.status_code, text)


def _requests(method, route):
    path = route.path.replace("{name}", _REQUIRED["name"])
    if method != "GET":
        return [(path, body) for body in _BODIES.get(route.path, [None])]
    required = [f"{name}={_REQUIRED[name]}" for name in _required_parameters(route.path, route.endpoint)]
    queries = _QUERIES.get(route.path, [""])
    return [(f"{path}?{'&'.join([*required, query])}", None) for query in queries]


@cache
def _required_parameters(path, endpoint):
    """Pages are not in the app's own schema."""
    app = FastAPI()
    app.add_api_route(path, endpoint, response_model=None)
    listed = app.openapi()["paths"][path]["get"].get("parameters", [])
    return [each["name"] for each in listed if each["in"] == "query" and each["required"]]
