"""The webhook sink, which follows the Standard Webhooks specification."""

import asyncio
import os
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property, lru_cache
from string import punctuation
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
from django.core.exceptions import ValidationError
from yarl import URL

from midaz_streaming.hub.sinks import guard
from midaz_streaming.hub.sinks.base import (
    COOLDOWN_SECONDS,
    MAX_RESPONSE_BYTES,
    Message,
    Result,
    SendContext,
    Sink,
)
from midaz_streaming.hub.sinks.signing import build_signature_headers
from midaz_streaming.hub.sinks.tls import build_tls_context

MAX_HEADER_COUNT = 20
MAX_HEADER_BYTES = 8192
_CONTENT_TYPE = "application/cloudevents+json"
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
# The headers that frame, route or sign a request.
_RESERVED_HEADER = re.compile(
    r"(content|webhook|proxy)-.*|accept-encoding|connection|expect|host|keep-alive|te|trailer"
    r"|transfer-encoding|upgrade",
    re.IGNORECASE,
)
_MAX_RETRY_AFTER_SECONDS = 86_400
_OVERLOAD_STATUSES = (429, 502, 504)
# A response that is read to its end leaves its connection reusable.
_MAX_READ_BYTES = 65_536
_BODY_TIMEOUT_SECONDS = 0.5


class WebhookSink(Sink):
    """Posts each message to an HTTPS URL."""

    fields = ("endpoint", "headers", "client_certificate", "client_key", "ca_certificate")

    def validate_subscription(self) -> None:
        endpoint = self.subscription.endpoint
        if not endpoint:
            raise ValidationError({"endpoint": "A webhook's URL is required."})
        try:
            guard.check_url(endpoint)
        except guard.ForbiddenEndpointError as error:
            raise ValidationError({"endpoint": str(error)}) from None
        validate_headers(self.subscription.headers or {})
        if any(self._tls_options):
            if urlsplit(endpoint).scheme != "https":
                raise ValidationError({"endpoint": "A certificate needs an https:// URL."})
            build_tls_context(*self._tls_options)

    def validate_customer_access(self) -> None:
        """Allow any URL that passes `validate_subscription()`."""

    def redact_endpoint(self, endpoint: str) -> str:
        with suppress(ValueError):
            url = urlsplit(endpoint)
            if url.hostname:
                return f"{url.scheme}://{url.hostname}"
        return "an invalid URL"

    async def send_messages(
        self, messages: Sequence[Message], context: SendContext
    ) -> list[Result]:
        [message] = messages
        headers = build_signature_headers(message.message_id, message.body, self._signing_secrets)
        headers.update(self._custom_headers)
        response = None
        body = bytearray()
        try:
            tls_context: ssl.SSLContext | bool = True
            if any(self._tls_options):
                tls_context = await self._tls_context
            async with context.connection.session.post(
                self._url,
                data=aiohttp.BytesPayload(message.body, content_type=_CONTENT_TYPE),
                headers=headers,
                allow_redirects=False,
                ssl=tls_context,
            ) as response:
                await _read_body(response, body)
        except (aiohttp.ClientError, OSError, ValueError, ValidationError) as error:
            context.connection.shut_down_socket()
            if response is None:  # Otherwise the status decides.
                return [Result(_describe_failure(error))]
        return [_build_result(response, bytes(body))]

    @cached_property
    def _url(self) -> URL:
        guard.check_url(self.subscription.endpoint)
        return build_url(self.subscription.endpoint)

    @cached_property
    def _signing_secrets(self) -> list[str]:
        return self.subscription.list_signing_secrets()

    @cached_property
    def _custom_headers(self) -> dict[str, str]:
        return self.subscription.headers or {}

    @cached_property
    def _tls_options(self) -> tuple[str, str, str]:
        subscription = self.subscription
        return subscription.client_certificate, subscription.client_key, subscription.ca_certificate

    @cached_property
    def _tls_context(self) -> asyncio.Future[ssl.SSLContext]:
        # Loading certificates takes tens of milliseconds, which would block the event loop.
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(None, build_tls_context, *self._tls_options)


def validate_headers(headers: Any) -> None:
    """Raise `ValidationError` unless `headers` is a valid dictionary of custom headers."""
    if not isinstance(headers, dict):
        raise ValidationError({"headers": "Give a dictionary of header names and values."})
    errors = []
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            errors.append(f"{name!a} is not a header name.")
        elif _RESERVED_HEADER.fullmatch(name):
            errors.append(f"The hub sets the header {name} itself.")
        elif not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value)):
            errors.append(f"The value of {name} must be printable ASCII on one line.")
    if len({str(name).lower() for name in headers}) < len(headers):
        errors.append("Two header names differ only in case.")
    byte_count = sum(len(f"{name}{value}") for name, value in headers.items())
    if len(headers) > MAX_HEADER_COUNT or byte_count > MAX_HEADER_BYTES:
        errors = [f"Give at most {MAX_HEADER_COUNT} headers, of {MAX_HEADER_BYTES:,} bytes in all."]
    if errors:
        raise ValidationError({"headers": errors})


async def _read_body(response: aiohttp.ClientResponse, body: bytearray) -> None:
    """Append the start of the response's body to `body`, which keeps it if the read fails."""
    content = response.content
    if content.is_eof():
        body += content.read_nowait()
        return
    async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
        while len(body) < _MAX_READ_BYTES and (chunk := await content.readany()):
            body += chunk


def _build_result(response: aiohttp.ClientResponse, body: bytes) -> Result:
    status = response.status
    text = f"HTTP {status}"
    body = body[:MAX_RESPONSE_BYTES]
    if 200 <= status < 300:
        return Result(text, delivered=True, status=status, response=body)
    if 300 <= status < 400:
        text += ": redirects are not followed, so change the endpoint"
        return Result(text, status=status, response=body)
    delay = parse_retry_after(response.headers.get("Retry-After", ""))
    if status in _OVERLOAD_STATUSES:
        delay = max(delay, COOLDOWN_SECONDS)
    return Result(text, retry_after=delay, gone=status == 410, status=status, response=body)


def parse_retry_after(header: str) -> float:
    """Return the seconds to wait for a number or an HTTP date, and 0 for anything else."""
    try:
        if header.strip().isdigit():
            return min(int(header), _MAX_RETRY_AFTER_SECONDS)
        retry_time = parsedate_to_datetime(header)
        delay = retry_time.replace(tzinfo=retry_time.tzinfo or UTC) - datetime.now(UTC)
    except ValueError, OverflowError:
        return 0
    return min(max(0, delay.total_seconds()), _MAX_RETRY_AFTER_SECONDS)


@lru_cache(maxsize=4096)
def build_url(endpoint: str) -> URL:
    """Escape only non-ASCII characters. aiohttp would also decode %2F and resolve dot segments."""
    parts = urlsplit(endpoint)
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    return URL(f"{URL(endpoint).origin()}{quote(target, punctuation)}", encoded=True)


def _describe_failure(error: Exception) -> str:
    """Describe `error` without aiohttp's message, which quotes the URL and so its token."""
    cause = getattr(error, "os_error", error)
    match error:
        case ValidationError():
            return error.messages[0]
        case aiohttp.ClientConnectorCertificateError():
            reason = getattr(error.certificate_error, "verify_message", "it is not trusted")
            return f"The TLS certificate was refused: {reason}"
        case aiohttp.ClientSSLError():
            return "The TLS handshake failed"
        case aiohttp.ClientConnectorDNSError():
            return "The host name was not found"
        case aiohttp.ConnectionTimeoutError():
            return "The host did not accept a connection in time"
        case aiohttp.ServerDisconnectedError():
            return "The connection was closed without an answer"
        case aiohttp.ClientResponseError():
            return "The answer was not valid HTTP, or had a header of over 32 KiB"
    if isinstance(error.__cause__, ssl.SSLError):
        # With TLS 1.3, a server rejects a client certificate after the handshake.
        return f"The TLS connection failed: {error.__cause__.reason}"
    if isinstance(cause, guard.ForbiddenEndpointError):
        return str(cause)
    if isinstance(cause, OSError):
        return os.strerror(cause.errno) if cause.errno else "The connection failed"
    return f"The request failed ({type(error).__name__})"
