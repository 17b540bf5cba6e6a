"""Why a whole request cannot be read. Sending it again will not help."""

from fleetlens_core.errors import FleetlensError


class MalformedError(FleetlensError):
    """The bytes are not what they claim to be."""


class TooLargeError(FleetlensError):
    def __init__(self, limit: int, setting: str = "limits.request_bytes", unit: str = "bytes") -> None:
        super().__init__(f"The request is over {limit:,} {unit}. Send smaller batches, or raise {setting}.")


class UnsupportedError(FleetlensError):
    """A content type or compression that is not read."""
