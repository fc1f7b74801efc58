"""The liveness endpoint behind `--health-port`."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Thread
from typing import Any

from django.core.management.base import CommandError

_SHUTDOWN_POLL_SECONDS = 0.2


class _HealthServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, port: int, is_healthy: Callable[[], bool]) -> None:
        # Kubernetes probes the pod's address, which may be of either family.
        if socket.has_dualstack_ipv6():
            self.address_family = socket.AF_INET6
        self.is_healthy = is_healthy
        super().__init__(("", port), _HealthRequestHandler)


class _HealthRequestHandler(BaseHTTPRequestHandler):
    server: _HealthServer
    timeout = 5

    def do_GET(self) -> None:
        is_healthy = self.server.is_healthy()
        self.send_response_only(HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(b"ok\n" if is_healthy else b"stalled\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a probe arrives every few seconds."""


@contextmanager
def run_health_server(port: int, is_healthy: Callable[[], bool]) -> Iterator[None]:
    """Answer a GET of any path on `port` with 200 while `is_healthy()`, and otherwise with 503."""
    if not 0 < port < 65_536:
        raise CommandError(f"--health-port must be between 1 and 65535, not {port}.")
    try:
        server = _HealthServer(port, is_healthy)
    except OSError as error:
        raise CommandError(f"--health-port {port} can't be bound: {error.strerror}.") from None
    with server:
        Thread(
            target=server.serve_forever,
            args=[_SHUTDOWN_POLL_SECONDS],
            name="midaz-streaming-health",
            daemon=True,
        ).start()
        try:
            yield
        finally:
            server.shutdown()
