"""The URLs of this installation, for the links in alerts and for the command's output."""

from fleetlens_core.settings import Settings

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def address(settings: Settings, port: int, *, otlp: bool = False) -> str:
    """Return the URL of one of this process's ports, as seen from the same machine."""
    host = _LOOPBACK_FOR_WILDCARD.get(settings.host, settings.host)
    scheme = "https" if otlp and settings.access.tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def base_url(settings: Settings) -> str:
    """Return the URL at which people open the pages, with no trailing slash."""
    return (settings.public_url or address(settings, settings.port)).rstrip("/")
