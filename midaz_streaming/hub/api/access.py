"""Authentication, tenant scoping and limits of the customers' API."""

from typing import Any, NamedTuple

from django.db import router
from django.db.models import Case, F, Q, QuerySet, When
from django.http import HttpRequest
from ninja.errors import AuthorizationError, HttpError
from ninja.security import HttpBearer
from ninja.utils import check_csrf

from midaz_streaming.conf import conf
from midaz_streaming.db.sql import build_id_list
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.hub.models import ApiKey, Delivery, RateLimit, Subscription, hash_text
from midaz_streaming.hub.repository import build_time

MAX_REQUEST_BYTES = 65_536
MAX_PAGE_SIZE = 500
MAX_SUBSCRIPTIONS = 50


class Quota(NamedTuple):
    """The requests that one tenant may make in each time window."""

    name: str
    max_requests: int
    window_seconds: int


REQUEST_QUOTA = Quota("requests", 100, 1)
# These make the web process wait for another server.
OUTBOUND_QUOTA = Quota("tests, replays and AWS checks", 20, 60)


class RateLimitError(StreamingError, HttpError):
    """A tenant has used up a quota."""

    def __init__(self, quota: Quota) -> None:
        limit = f"{quota.max_requests} {quota.name} in {quota.window_seconds} s"
        super().__init__(429, f"The limit is {limit}.")
        self.retry_after = quota.window_seconds


class TenantAuthentication(HttpBearer):
    """Sets `request.auth` to the tenant's id, and counts the request against its quota."""

    def __call__(self, request: HttpRequest) -> str | None:
        if conf.hub_api_authenticator is None:
            tenant_id = super().__call__(request)
        else:
            tenant_id = conf.hub_api_authenticator(request)
            # A browser adds cookies to cross-site requests, but never a bearer token.
            uses_cookies = request.COOKIES and not _has_bearer_token(request)
            if tenant_id and uses_cookies and check_csrf(request):
                raise AuthorizationError(message="The CSRF check failed.")
        if not tenant_id:
            return None
        consume_quota(str(tenant_id), REQUEST_QUOTA)
        return str(tenant_id)

    def authenticate(self, request: HttpRequest, token: str) -> str | None:
        api_keys = ApiKey.objects.using(router.db_for_write(ApiKey))
        matching = api_keys.filter(token_hash=hash_text(token.strip()))
        return matching.values_list("tenant_id", flat=True).first()


def _has_bearer_token(request: HttpRequest) -> bool:
    return request.headers.get("Authorization", "").lower().startswith("bearer ")


def get_tenant_id(request: Any) -> str:
    """Return the tenant that `request` was authenticated as."""
    return str(request.auth)


def filter_rate_limit(tenant_id: str, quota: Quota) -> QuerySet[RateLimit]:
    """Return the row that counts this tenant's use of `quota`, if it exists."""
    rows = RateLimit.objects.using(router.db_for_write(RateLimit))
    return rows.filter(id=_compute_counter_id(tenant_id, quota))


def _compute_counter_id(tenant_id: str, quota: Quota) -> str:
    return hash_text(f"{quota.name}\n{tenant_id}")


def consume_quota(tenant_id: str, quota: Quota) -> None:
    """Count one request in the database, which all web processes share, or raise."""
    counter = filter_rate_limit(tenant_id, quota)
    has_expired = Q(window_end__lte=build_time(counter.db))
    available = counter.filter(has_expired | Q(request_count__lt=quota.max_requests))
    # MySQL assigns from left to right, so `window_end` must come last.
    values = {
        "request_count": Case(When(has_expired, then=1), default=F("request_count") + 1),
        "window_end": Case(
            When(has_expired, then=build_time(counter.db, quota.window_seconds)),
            default=F("window_end"),
        ),
    }
    if available.update(**values):
        return
    counter.get_or_create(id=_compute_counter_id(tenant_id, quota))
    if not available.update(**values):
        raise RateLimitError(quota)


def filter_subscriptions(request: HttpRequest) -> QuerySet[Subscription]:
    """Return the authenticated tenant's subscriptions. Every view starts from these."""
    tenant_id = get_tenant_id(request)
    subscriptions = Subscription.objects.using(router.db_for_write(Subscription))
    candidates = subscriptions.filter(tenant_id=tenant_id).values_list("id", "tenant_id")
    # A collation may ignore case and trailing spaces.
    ids = [pk for pk, stored_tenant_id in candidates if stored_tenant_id == tenant_id]
    return subscriptions.filter(id__in=build_id_list(ids))


def filter_deliveries(request: HttpRequest) -> QuerySet[Delivery]:
    """Return the deliveries of the authenticated tenant's subscriptions."""
    subscriptions = filter_subscriptions(request)
    ids = build_id_list(subscriptions.values_list("id", flat=True))
    return Delivery.objects.using(subscriptions.db).filter(subscription__in=ids)


def get_object[T](rows: QuerySet[Any, T], object_id: int) -> T:
    """Return the row with this id, or answer 404, also if it is another tenant's."""
    row = rows.filter(id=object_id).first()
    if row is None:
        raise HttpError(404, f"There is no {rows.model._meta.verbose_name} with this id.")
    return row
