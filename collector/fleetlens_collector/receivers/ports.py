"""Listening sockets and TLS, with the remedy when they cannot be had."""

import errno
import socket
import ssl

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.access import TlsSettings

BACKLOG = 2048  # a fleet reconnects all at once after a restart


def listen(host: str, port: int, purpose: str, flag: str) -> socket.socket:
    try:
        # IPv4 sorts first, so `localhost` is 127.0.0.1 where it has both addresses.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise FleetlensError(
                f"Port {port} ({purpose}) is in use on {host}, perhaps by an OpenTelemetry Collector."
                f" Stop that program, or choose another port with {flag}."
            ) from None
        message = f"Cannot listen for {purpose} on {host}, port {port}: {error}. Check --host and {flag}."
        raise FleetlensError(message) from None
    # Connections inherit it. Otherwise those of machines that have vanished would stay open for ever.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def tls_context(tls: TlsSettings | None, protocol: str) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols([protocol])
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        raise FleetlensError(
            f"access.tls: {tls.cert_file} and {tls.key_file} must be a PEM certificate and its"
            f" unencrypted key. Cause: {error}"
        ) from None
    if tls.client_ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(tls.client_ca_file)
        except OSError as error:
            message = f"access.tls: {tls.client_ca_file} must hold PEM certificates. Cause: {error}"
            raise FleetlensError(message) from None
    return context
