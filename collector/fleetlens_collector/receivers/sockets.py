"""What the servers share: listening sockets, TLS, timers, and closing a connection safely."""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.access import TlsSettings
from fleetlens_core.settings.intake import LimitSettings
from fleetlens_core.watched_files import WatchedFiles

BACKLOG = 2048  # after a restart, all senders reconnect at once


def listen(host: str, port: int, purpose: str, flag: str) -> socket.socket:
    """Open a listening socket. If that fails, the error names `purpose` and the command-line `flag`."""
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
    # Connections inherit keep-alive. Without it, a connection from a dead machine would never close.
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


class _ReloadingContext(ssl.SSLContext):
    """Passes each new connection to a TLS context built from the latest valid certificate files.

    The files are not loaded into the context that is in use. A key that does not match would break that
    context, and a client CA could never be removed from it.
    """

    files: WatchedFiles[ssl.SSLContext]

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.files.current().wrap_bio(*arguments, **options)


def tls_context(tls: TlsSettings | None, protocol: str) -> ssl.SSLContext | None:
    if tls is None:
        return None
    paths = [path for path in (tls.cert_file, tls.key_file, tls.client_ca_file) if path]
    context = _ReloadingContext(ssl.PROTOCOL_TLS_SERVER)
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


class Timer:
    """Runs one action after a delay. Setting a new action cancels the earlier one."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.TimerHandle | None = None

    def set(self, delay: timedelta, action: Callable[[], None]) -> None:
        self.clear()
        self._handle = self._loop.call_later(delay.total_seconds(), action)

    def clear(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None


def stop_writing(transport: asyncio.Transport) -> None:
    """Half-close the connection: send end-of-file, and keep reading until the peer closes.

    Closing a socket that has unread input resets the connection, and the peer may then lose our reply. The
    caller must discard further input, and must set a deadline for the peer to close.
    """
    if not transport.is_closing():
        transport.resume_reading()
        if transport.can_write_eof():  # a TLS connection cannot be half-closed
            with suppress(OSError):
                transport.write_eof()
