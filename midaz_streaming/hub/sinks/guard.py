"""Refuses webhook URLs and addresses that lead into the hub's own network."""

import socket
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import urlsplit

from yarl import URL

from midaz_streaming.conf import conf
from midaz_streaming.exceptions import StreamingError

_OVERRIDE_HINT = "unless STREAMING_HUB_ALLOW_PRIVATE_SINKS is true"
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")


class ForbiddenEndpointError(StreamingError, OSError):
    """A refused URL or address. As an `OSError`, it makes aiohttp try the host's next address."""


def check_url(url: str) -> None:
    """Raise if `url` is malformed or private. A host name is checked when it is connected to."""
    _check_url(url, conf.hub_allow_private_sinks)


@lru_cache(maxsize=4096)
def _check_url(url: str, allow_private: bool) -> None:
    try:
        parts = urlsplit(url)
        host = URL(url).raw_host
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https") or not url.isprintable() or " " in url:
        raise ForbiddenEndpointError(
            "A webhook's endpoint must be a URL, such as https://example.com/events."
        )
    if "@" in parts.netloc:
        raise ForbiddenEndpointError(
            "The URL must not hold credentials. Put them in an Authorization header."
        )
    if parts.scheme == "http" and not allow_private:
        raise ForbiddenEndpointError(f"Plain HTTP is refused {_OVERRIDE_HINT}.")
    if address := _parse_address(host.rstrip(".")):
        check_address(address)


def _parse_address(host: str) -> IPv4Address | IPv6Address | None:
    """Return the address that `host` denotes without a DNS lookup, if any."""
    if host.rpartition(".")[2] == "localhost":
        return IPv4Address("127.0.0.1")
    with suppress(OSError):  # Also reads forms such as 127.1 and 0x7f000001.
        return IPv4Address(socket.inet_aton(host))
    with suppress(ValueError):
        return ip_address(host)
    return None


def check_address(address: IPv4Address | IPv6Address) -> None:
    """Raise unless `address` is public, or private addresses are allowed."""
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    is_routed = address.version == 4 or address in _GLOBAL_UNICAST
    is_public = is_routed and address.is_global and not address.is_multicast
    if not (is_public or conf.hub_allow_private_sinks):
        raise ForbiddenEndpointError(
            f"Loopback, private and link-local addresses are refused {_OVERRIDE_HINT}."
        )


def create_checked_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Create the socket for one resolved address, so that DNS cannot change it after the check."""
    family, socket_type, protocol, _, socket_address = address_info
    check_address(ip_address(socket_address[0]))
    return socket.socket(family, socket_type, protocol)
