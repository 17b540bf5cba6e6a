"""Where this installation is reached: for the links in alerts, and for what the command prints."""

from fleetlens_core.settings import Settings

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def address(settings: Settings, port: int, *, otlp: bool = False) -> str:
    """One of the process's own ports, as seen from its machine."""
    host = _LOOPBACK_OF.get(settings.host, settings.host)
    scheme = "https" if otlp and settings.access.tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def base_url(settings: Settings) -> str:
    return (settings.public_url or address(settings, settings.port)).rstrip("/")
