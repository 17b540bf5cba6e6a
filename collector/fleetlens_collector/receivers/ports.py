"""Listening sockets and TLS, with the remedy when they cannot be had."""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable
from typing import Any

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.access import TlsSettings
from fleetlens_core.settings.intake import LimitSettings
from fleetlens_core.watched_files import WatchedFiles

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


async def start_serving(
    connect: Callable[[], asyncio.Protocol],
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    limits: LimitSettings,
) -> asyncio.Server:
    return await asyncio.get_running_loop().create_server(
        connect,
        sock=listener,
        backlog=BACKLOG,
        ssl=tls,
        ssl_handshake_timeout=limits.header_timeout.total_seconds() if tls else None,
    )


class _RenewedContext(ssl.SSLContext):
    """Gives each new connection to a context made from the latest usable files.

    Loading into a context that is in use would break it if the key did not match, and could never
    remove a client CA.
    """

    files: WatchedFiles[ssl.SSLContext]

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.files.current().wrap_bio(*arguments, **options)


def tls_context(tls: TlsSettings | None, protocol: str) -> ssl.SSLContext | None:
    if tls is None:
        return None
    paths = [path for path in (tls.cert_file, tls.key_file, tls.client_ca_file) if path]
    context = _RenewedContext(ssl.PROTOCOL_TLS_SERVER)
    context.files = WatchedFiles(paths, lambda _: _load_context(tls, protocol))
    return context


def _load_context(tls: TlsSettings, protocol: str) -> ssl.SSLContext:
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
