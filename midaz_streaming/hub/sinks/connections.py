"""The hub's HTTP connections. aiohttp limits only those in use, so idle ones are counted here."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from midaz_streaming.hub.sinks import guard

_MAX_HEADER_BYTES = 32_768
_DEFAULT_HEADERS = {
    "User-Agent": "midaz-streaming-hub",
    "Accept-Encoding": "identity",
}
# The sender times the whole request. This timeout leaves time for a host's next address.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5)


class Connection:
    """An HTTP client for one request at a time, which holds at most one socket."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self.session = aiohttp.ClientSession(
            # Without happy eyeballs, a host's addresses are tried sequentially.
            connector=aiohttp.TCPConnector(
                socket_factory=self._create_socket, happy_eyeballs_delay=None
            ),
            # One tenant's cookies must not reach another tenant's endpoint.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_DEFAULT_HEADERS,
            timeout=_TIMEOUT,
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )

    def shut_down_socket(self) -> None:
        """Drop the socket. A graceful close would block on a peer that does not read."""
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        """Release the socket and the session."""
        self.shut_down_socket()
        await self.session.close()

    def _create_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        self.shut_down_socket()
        self._socket = guard.create_checked_socket(address_info)
        return self._socket


class ConnectionPool:
    """Keeps up to `max_size` connections, and evicts those of the least recently used key."""

    def __init__(self, max_size: int) -> None:
        self._available_capacity = max_size
        self._idle: dict[object, list[Connection]] = {}

    @asynccontextmanager
    async def acquire_connection(self, key: object) -> AsyncIterator[Connection]:
        """Lend a connection that was last used with `key`, or else a new one."""
        if key in self._idle:
            connection = self._pop_connection(key)
        else:
            if self._available_capacity > 0:
                self._available_capacity -= 1
            else:
                await self._evict_connection()
            connection = Connection()
        try:
            yield connection
        finally:
            self._idle[key] = [*self._idle.pop(key, ()), connection]

    async def close(self) -> None:
        """Close the idle connections."""
        while self._idle:
            await self._evict_connection()

    async def _evict_connection(self) -> None:
        await self._pop_connection(next(iter(self._idle))).close()

    def _pop_connection(self, key: object) -> Connection:
        connection = self._idle[key].pop()
        if not self._idle[key]:
            del self._idle[key]
        return connection
