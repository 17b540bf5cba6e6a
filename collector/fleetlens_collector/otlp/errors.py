"""The reasons why a whole request cannot be read. In each case, sending it again will not help."""

from fleetlens_core.errors import FleetlensError


class MalformedError(FleetlensError):
    """The body is not valid in the format or compression that the sender named."""


class TooLargeError(FleetlensError):
    """The request is over a limit. The message names the setting that raises the limit."""

    def __init__(self, limit: int, setting: str = "limits.request_bytes", unit: str = "bytes") -> None:
        super().__init__(f"The request is over {limit:,} {unit}. Send smaller batches, or raise {setting}.")


class UnsupportedError(FleetlensError):
    """Fleetlens cannot read this content type or compression."""
