"""The errors that callers are told about. Every error body is `{"error": {"code", "message"}}`."""

from enum import StrEnum

from pydantic import BaseModel, Field

from fleetlens_core.errors import FleetlensError


class Code(StrEnum):
    BAD_REQUEST = "bad_request"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    CONFLICT = "conflict"
    TOO_LARGE = "too_large"
    INVALID = "invalid"
    OVER_LIMIT = "over_limit"
    INTERNAL = "internal"
    UNAVAILABLE = "unavailable"


class Error(BaseModel):
    code: Code = Field(description="The type of error, for programs to check.")
    message: str = Field(description="For people to read: the cause and, if there is one, the fix.")


class ErrorBody(BaseModel):
    error: Error


class ApiError(FleetlensError):
    """Raised to refuse a request. The caller receives the code and the message."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
