"""Adds to the OpenAPI schema what the guard enforces, which FastAPI cannot see."""

from typing import Any

from fleetlens_api.guard import accepted_scopes

_ERROR = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorBody"}}}


def describe_access(schema: dict[str, Any]) -> None:
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            operation["security"] = [{"token": [s.value]} for s in accepted_scopes(method.upper(), path)]
            # Errors are JSON even on a route that answers in another type.
            for status in ("4XX", "503"):
                operation["responses"][status]["content"] = _ERROR
