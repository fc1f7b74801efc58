"""The manifest view and the health view."""

from collections.abc import Callable
from typing import Any

from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_safe

from midaz_streaming.conf import conf
lazy from midaz_streaming.contract.manifest import build_manifest as build_manifest
lazy from midaz_streaming.ops.backlog import build_health_report

_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def _make_read_only(view: Callable[[HttpRequest], HttpResponse]) -> Callable[..., Any]:
    """Answer other methods with 405, not CSRF's 403, and open no transaction for the request."""
    for alias in connections:
        view = transaction.non_atomic_requests(alias)(view)
    return csrf_exempt(require_safe(view))


@_make_read_only
def manifest(request: HttpRequest) -> HttpResponse:
    """Serve the catalog of the events that this service publishes."""
    document = build_manifest(conf.source, request.path, outbox=conf.outbox)
    return JsonResponse(document, headers=_HEADERS)


@_make_read_only
def health(request: HttpRequest) -> HttpResponse:
    """Answer 503, with the cause and remedy, if an event is parked, late or can't be sent."""
    report = build_health_report()
    return JsonResponse(report, status=200 if report["status"] == "ok" else 503, headers=_HEADERS)
