"""The customers' API, built on Django Ninja."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import ValidationError
from django.db import OperationalError, connections, transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import URLPattern, URLResolver, path
from django.utils.cache import add_never_cache_headers
from ninja import NinjaAPI, errors

from midaz_streaming.hub.api import deliveries, subscriptions
from midaz_streaming.hub.api.access import MAX_REQUEST_BYTES, RateLimitError, TenantAuthentication
from midaz_streaming.hub.catch_up import CatchUpError
from midaz_streaming.hub.encryption import DecryptionError
from midaz_streaming.logs import logger
from midaz_streaming.redaction import describe_error

api = NinjaAPI(
    title="Midaz streaming hub",
    version="1",
    urls_namespace="midaz_streaming_hub",
    auth=TenantAuthentication(),
    docs_url=None,  # Its page would load scripts from another site.
)
api.add_router("", subscriptions.router)
api.add_router("", deliveries.router)


def build_urlpatterns() -> list[URLResolver]:
    """Return the API's routes, under `v1/`."""
    patterns, app_name, namespace = api.urls
    for pattern in patterns:
        if isinstance(pattern, URLPattern):
            pattern.callback = _wrap_view(pattern.callback)
    return [path("v1/", (patterns, app_name, namespace))]


def _wrap_view(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @login_not_required
    @wraps(view)
    def limited_view(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        # A chunked request has no declared length.
        declared_length = request.headers.get("Content-Length", "")
        is_declared_too_large = (
            declared_length.isdecimal() and int(declared_length) > MAX_REQUEST_BYTES
        )
        if is_declared_too_large or len(request.body) > MAX_REQUEST_BYTES:
            return _build_error(413, f"A request may have at most {MAX_REQUEST_BYTES:,} bytes.")
        response = view(request, **kwargs)
        add_never_cache_headers(response)
        return response

    # With ATOMIC_REQUESTS, a request would hold its locks while it waits for an endpoint.
    for alias in connections:
        transaction.non_atomic_requests(alias)(limited_view)
    return limited_view


def _build_error(status: int, detail: str, field_errors: Any = None) -> HttpResponse:
    return JsonResponse({"detail": detail, "errors": field_errors or {}}, status=status)


@api.exception_handler(errors.HttpError)
def _handle_http_error(request: HttpRequest, error: errors.HttpError) -> HttpResponse:
    response = _build_error(error.status_code, str(error))
    if isinstance(error, errors.AuthenticationError):
        response["WWW-Authenticate"] = "Bearer"
    if isinstance(error, RateLimitError):
        response["Retry-After"] = error.retry_after
    return response


@api.exception_handler(errors.ValidationError)
def _handle_schema_error(request: HttpRequest, error: errors.ValidationError) -> HttpResponse:
    field_errors: dict[str, list[str]] = {}
    for details in error.errors:
        # The location starts with "body" and the view's parameter, or with "query" or "path".
        location = details["loc"]
        name = location[2:] if location[0] == "body" else location[1:]
        field_errors.setdefault(".".join(map(str, name)) or "body", []).append(details["msg"])
    return _build_error(422, "The request is not valid.", field_errors)


@api.exception_handler(ValidationError)
def _handle_model_error(request: HttpRequest, error: ValidationError) -> HttpResponse:
    return _build_error(422, "The request is not valid.", error.message_dict)


@api.exception_handler(CatchUpError)
@api.exception_handler(DecryptionError)
@api.exception_handler(OperationalError)
def _handle_outage(request: HttpRequest, error: Exception) -> HttpResponse:
    logger.error("The hub's API could not serve a request: %s", describe_error(error))
    return _build_error(503, "The service cannot do this at the moment. Try again later.")
