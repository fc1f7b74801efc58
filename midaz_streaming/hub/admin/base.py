"""What the hub's admin pages share: their scope, the subscription search and state texts."""

from contextlib import suppress
from datetime import UTC, datetime
from time import time
from typing import Any

from django.db import connections, router
from django.db.models import QuerySet
from django.http import HttpRequest

from midaz_streaming import tenancy
from midaz_streaming.admin.base import ActionsAdmin
from midaz_streaming.formatting import format_duration
from midaz_streaming.hub.encryption import DecryptionError
from midaz_streaming.hub.models import Subscription
from midaz_streaming.hub.sinks import WEBHOOK, get_sink_class

ACTIVE = "Active"


class HubAdmin(ActionsAdmin):
    """With a schema per tenant, only the public schema's admin shows the hub's shared tables."""

    class Media:
        css = {"all": ["midaz_streaming_hub/admin.css"]}

    def has_module_permission(self, request: HttpRequest) -> bool:
        return self._is_public_schema() and super().has_module_permission(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self._is_public_schema() and super().has_add_permission(request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        rows = super().get_queryset(request)
        return rows if self._is_public_schema() else rows.none()

    def _is_public_schema(self) -> bool:
        return not tenancy.get_tenant_schema(connections[router.db_for_write(self.model)])


def can_view_secrets(request: HttpRequest) -> bool:
    """Return whether the user may see secrets, header values and the paths of URLs."""
    return request.user.has_perm("midaz_streaming_hub.change_subscription")


class SubscriptionSearch:
    """Searches subscriptions in memory, because the database has only encrypted endpoints."""

    def __init__(self, request: HttpRequest, using: str) -> None:
        self._can_view_secrets = can_view_secrets(request)
        subscriptions = Subscription.objects.using(using).only(
            "tenant_id", "name", "sink", "endpoint"
        )
        self._texts = {row.id: self._build_text(row) for row in subscriptions}

    def find_ids(self, term: str) -> set[int]:
        """Return the subscriptions whose `#id`, tenant, name or visible endpoint has `term`."""
        if "://" in term and not self._can_view_secrets:
            term = get_sink_class(WEBHOOK)(Subscription()).redact_endpoint(term)
        term = term.casefold()
        return {pk for pk, text in self._texts.items() if term in text or term == f"#{pk}"}

    def _build_text(self, subscription: Subscription) -> str:
        endpoint = subscription.destination
        if self._can_view_secrets:
            with suppress(DecryptionError):
                endpoint = subscription.endpoint
        return f"{subscription.tenant_id}\n{subscription.name}\n{endpoint}".casefold()


def format_time(milliseconds: int) -> str:
    """Format a stored time in UTC."""
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def get_remaining_pause(subscription: Subscription) -> float:
    """Return the seconds until the subscription's pause ends, or 0."""
    return max(0, subscription.paused_until / 1000 - time())


def is_catching_up(subscription: Subscription) -> bool:
    """Return whether the subscription waits for a catch-up."""
    catch_up = subscription.get_catch_up()
    return catch_up is not None and not catch_up.is_finished


def describe_state(subscription: Subscription) -> str:
    """Return `ACTIVE`, or why the subscription's deliveries wait."""
    if not subscription.is_decrypted:
        return "Waiting, because no key in STREAMING_HUB_ENCRYPTION_KEYS decrypts it"
    if not subscription.enabled:
        if subscription.disabled_reason:
            reason = Subscription.DisabledReason(subscription.disabled_reason)
            return f"Disabled, because {reason.label}"
        return "Disabled"
    conditions = []
    if is_catching_up(subscription):
        conditions.append("catching up")
    if subscription.failing_since:
        failing_seconds = time() - subscription.failing_since.timestamp()
        conditions.append(f"failing for {format_duration(failing_seconds)}")
    if remaining_pause := get_remaining_pause(subscription):
        conditions.append(f"paused for another {format_duration(remaining_pause)}")
    return ", and ".join(conditions).capitalize() or ACTIVE
