"""The rules for addresses, headers and retries. No test here connects a socket."""

import socket
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import pytest
from django.core.exceptions import ValidationError

from midaz_streaming.hub.repository import compute_backoff
from midaz_streaming.hub.sinks import guard, webhook

PRIVATE = """
    127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
    224.0.0.1 ::1 :: fe80::1 fd00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::a00:1
    2002:a00:1:: ::10.0.0.1
"""


def build_address_info(address):
    return socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 443)


@pytest.mark.parametrize("address", PRIVATE.split())
def test_private_addresses_get_no_socket(address, configure):
    with pytest.raises(guard.ForbiddenEndpointError):
        guard.create_checked_socket(build_address_info(address))
    configure(STREAMING_HUB_ALLOW_PRIVATE_SINKS=True)
    guard.create_checked_socket(build_address_info(address)).close()


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"])
def test_public_addresses_get_socket(address):
    with guard.create_checked_socket(build_address_info(address)) as unconnected:
        assert unconnected.fileno() > 0


@pytest.mark.parametrize(
    "url",
    [
        "http://example.com",
        "ftp://example.com",
        "example.com",
        "https://",
        "https://a:b@example.com",
        "https://example.com:x",
        "https://[::1]/",
        "https://LOCALHOST./",
        "https://app.localhost/",
        "https://0x7f000001/",
        "https://2130706433/",
        "https://10.1/",
        "https://\uff11\uff10.0.0.1/",
        "https://example.com/\n",
    ],
)
def test_malformed_or_private_url_is_refused(url):
    with pytest.raises(guard.ForbiddenEndpointError):
        guard.check_url(url)


@pytest.mark.parametrize(
    ("headers", "expected_text"),
    [
        (["X-Key"], "dictionary"),
        ({"X Key": "1"}, "not a header name"),
        ({"Host": "internal"}, "sets the header Host"),
        ({"Webhook-Signature": "v1,x"}, "sets the header"),
        ({"content-length": "1"}, "sets the header"),
        ({"X-Key": "a\r\nHost: b"}, "printable ASCII"),
        ({"X-Key": 1}, "printable ASCII"),
        ({"X-Key": "a", "x-key": "b"}, "only in case"),
        ({"X-Key": "x" * 9000}, "8,192 bytes"),
        ({f"X-{index}": "1" for index in range(21)}, "at most 20"),
    ],
)
def test_invalid_custom_headers_are_refused(headers, expected_text):
    with pytest.raises(ValidationError, match=expected_text):
        webhook.validate_headers(headers)


def test_retry_after_parses_seconds_and_dates():
    assert [
        webhook.parse_retry_after(text) for text in (" 7 ", "", "soon", "-1", "²", "9" * 30)
    ] == [
        7,
        0,
        0,
        0,
        0,
        86_400,
    ]
    for zone in (UTC, timezone(timedelta(hours=-3))):
        in_a_minute = format_datetime(datetime.now(zone) + timedelta(minutes=1))
        assert 55 < webhook.parse_retry_after(in_a_minute) <= 60


@pytest.mark.parametrize(("attempts", "max_delay"), [(0, 1), (3, 8), (500, 3600)])
def test_backoff_doubles_with_jitter(attempts, max_delay):
    delays = {compute_backoff(attempts) for _ in range(20)}
    assert len(delays) > 1
    assert all(max_delay / 2 <= delay <= max_delay for delay in delays)
