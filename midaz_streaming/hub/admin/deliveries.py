"""The pages of deliveries."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from django.contrib import admin, messages
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html, format_html_join

from midaz_streaming.admin.base import QueueAdmin
from midaz_streaming.db.sql import build_id_list
from midaz_streaming.formatting import format_count, format_duration
from midaz_streaming.hub.admin import base
from midaz_streaming.hub.encryption import DecryptionError
from midaz_streaming.hub.models import (
    DELIVERY_STATES,
    IS_BLOCKED,
    IS_RETRYING,
    Attempt,
    Delivery,
    Subscription,
    escape_text,
)
from midaz_streaming.hub.sinks import PULL
lazy from midaz_streaming.hub import repository

type Selection = QuerySet[Delivery]

_OVERDUE_SECONDS = 60
_MAX_SEARCH_TERMS = 10
_MAX_LINKS = 3
# Shorter parts of a URL or a header are not masked in a response.
_MIN_SECRET_LENGTH = 4


class StateChoice(NamedTuple):
    """One choice of the state filter."""

    label: str
    condition: Q


STATE_FILTERS = frozendict(
    pending=StateChoice("Pending", DELIVERY_STATES["pending"]),
    blocked=StateChoice("Blocked by an earlier event", IS_BLOCKED),
    failed=StateChoice("Failed", IS_RETRYING | DELIVERY_STATES["failed"]),
    retrying=StateChoice("Failed, and retrying", IS_RETRYING),
    refused=StateChoice("Failed, and refused", DELIVERY_STATES["failed"]),
    skipped=StateChoice("Skipped", DELIVERY_STATES["skipped"]),
    delivered=StateChoice("Delivered", DELIVERY_STATES["delivered"]),
)


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(state, choice.label) for state, choice in STATE_FILTERS.items()]

    def queryset(self, request: HttpRequest, queryset: Selection) -> Selection:
        choice = STATE_FILTERS.get(self.value() or "")
        return queryset.filter(choice.condition) if choice else queryset


class SubscriptionFilter(admin.SimpleListFilter):
    """Appears only while a link has selected a subscription, and offers to clear it."""

    title = parameter_name = "subscription"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        value = self.value()
        if value is None:
            return []
        subscription = model_admin.admin_site.get_model_admin(Subscription).get_object(
            request, value
        )
        self.subscription = subscription
        return [(value, str(subscription or "An unknown subscription"))]

    def queryset(self, request: HttpRequest, queryset: Selection) -> Selection:
        return (
            queryset.filter(subscription=self.subscription)
            if self.subscription
            else queryset.none()
        )


@admin.register(Delivery)
class DeliveryAdmin(base.HubAdmin, QueueAdmin):
    change_form_template = "admin/midaz_streaming_hub/delivery.html"
    list_display = (
        "event_key",
        "event_id",
        "get_subscription",
        "get_status",
        "attempts",
        "get_last_result",
        "get_age",
    )
    list_filter = (SubscriptionFilter, StateFilter)
    allowed_lookups = ("state", "subscription")
    search_fields = ("event_id",)
    search_help_text = (
        "An event's id, webhook-id, key or subject, or part of a tenant or an endpoint. "
        "Several words must all match."
    )
    actions = ("replay", "skip")
    fields = (
        "get_details",
        "get_last_result",
        "attempts",
        "get_queued_at",
        "get_subscription",
        "event_key",
        "event_id",
        "get_webhook_id",
        "get_subject",
        "source",
        "get_payload",
    )

    def has_replay_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("midaz_streaming_hub.replay_delivery")

    def has_skip_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("midaz_streaming_hub.skip_delivery")

    def get_queryset(self, request: HttpRequest) -> Selection:
        return super().get_queryset(request).select_related("subscription__catch_up")

    def get_search_results(
        self, request: HttpRequest, queryset: Selection, search_term: str
    ) -> tuple[Selection, bool]:
        terms = search_term.split()[:_MAX_SEARCH_TERMS]
        if not terms:
            return queryset, False
        search = base.SubscriptionSearch(request, queryset.db)
        condition = Q()
        for term in terms:
            condition &= _match_event(term) | Q(
                subscription__in=build_id_list(search.find_ids(term))
            )
        if len(terms) > 1:  # An id or a subject can hold spaces.
            condition |= _match_event(search_term.strip())
        return queryset.filter(condition), False

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        delivery = context["original"]
        attempts = Attempt.objects.using(delivery._state.db).filter(delivery=delivery)
        show_secrets = base.can_view_secrets(request)
        context["attempts"] = [
            _format_attempt(attempt, delivery.subscription, show_secrets)
            for attempt in attempts.order_by("-number")
        ]
        return super().render_change_form(request, context, *args, **kwargs)

    def get_page_actions(self, obj: Delivery) -> dict[str, str]:
        return {"replay": "Replay"} if obj.finished_at else {"replay": "Replay", "skip": "Skip"}

    @admin.display(description="Subscription")
    def get_subscription(self, delivery: Delivery) -> str:
        return self._format_links([delivery.subscription])

    @admin.display(description="State")
    def get_status(self, delivery: Delivery) -> str:
        if delivery.state == "pending":
            return _describe_wait(delivery)
        if delivery.state == "failed":
            return "Refused. Later events with its ordering key wait until you replay or skip it"
        return delivery.state.capitalize()

    @admin.display(description="State")
    def get_details(self, delivery: Delivery) -> str:
        status = self.get_status(delivery)
        if not delivery.is_blocked:
            return status
        deliveries = Delivery.objects.using(delivery._state.db).defer("body")
        unfinished = deliveries.filter(ordering_key=delivery.ordering_key, finished_at=0)
        first = unfinished.order_by("sort_order", "id").first() or delivery
        url = self.build_url(Delivery, "change", first.pk)
        return format_html('{}: <a href="{}">{}</a>', status, url, first)

    @admin.display(description="Last result")
    def get_last_result(self, delivery: Delivery) -> str:
        return delivery.last_error

    @admin.display(description="webhook-id")
    def get_webhook_id(self, delivery: Delivery) -> str:
        return delivery.message_id

    @admin.display(description="Subject")
    def get_subject(self, delivery: Delivery) -> str:
        return delivery.get_subject()

    @admin.action(description="Replay selected deliveries", permissions=["replay"])
    def replay(self, request: HttpRequest, queryset: Selection) -> HttpResponse | None:
        selected_count = queryset.count()
        if selected_count > 1 and "confirmed" not in request.POST:
            return self.render_confirmation(
                request,
                "admin/midaz_streaming_hub/replay.html",
                f"Replay {format_count(selected_count, 'delivery')}?",
                queryset,
                delivered_count=queryset.filter(delivered=True).count(),
            )
        counts = repository.replay_deliveries(queryset)
        if busy_count := selected_count - sum(counts.values()):
            message = (
                f"Did not replay {format_count(busy_count, 'delivery')} that a hub is sending."
            )
            self.message_user(request, message, messages.WARNING)
        subscriptions = self._log_action(request, queryset.db, counts, "Replayed")
        disabled = [subscription for subscription in subscriptions if not subscription.enabled]
        disabled_count = sum(counts[subscription.pk] for subscription in disabled)
        if queued_count := sum(counts.values()) - disabled_count:
            message = (
                f"Queued {format_count(queued_count, 'delivery')} for a running hub to send now. "
                "Reload the page to see the result."
            )
            self.message_user(request, message, messages.SUCCESS)
        if disabled:
            unlisted_count = len(disabled[_MAX_LINKS:])
            message = format_html(
                "Queued {} that will not be sent until you resume {}{}.",
                format_count(disabled_count, "delivery"),
                self._format_links(disabled[:_MAX_LINKS]),
                f" and {unlisted_count:,} more" if unlisted_count else "",
            )
            self.message_user(request, message, messages.WARNING)
        return None

    @admin.action(description="Skip selected deliveries", permissions=["skip"])
    def skip(self, request: HttpRequest, queryset: Selection) -> HttpResponse | None:
        selected_count = queryset.count()
        unfinished = queryset.filter(finished_at=0)
        if "confirmed" not in request.POST and (unfinished_count := unfinished.count()):
            title = f"Skip {format_count(unfinished_count, 'delivery')}?"
            template = "admin/midaz_streaming_hub/skip.html"
            return self.render_confirmation(request, template, title, unfinished)
        counts = repository.skip_deliveries(queryset)
        self._log_action(request, queryset.db, counts, "Skipped")
        if skipped_count := sum(counts.values()):
            message = (
                f"Skipped {format_count(skipped_count, 'delivery')}. Later events can be sent."
            )
            self.message_user(request, message, messages.SUCCESS)
        if unchanged_count := selected_count - skipped_count:
            message = (
                f"Left {format_count(unchanged_count, 'delivery')} unchanged: already finished, "
                "or being sent right now."
            )
            self.message_user(request, message, messages.WARNING)
        return None

    def _log_action(
        self, request: HttpRequest, using: str, counts: dict[int, int], verb: str
    ) -> list[Subscription]:
        subscriptions = list(Subscription.objects.using(using).in_bulk(counts).values())
        for subscription in subscriptions:
            message = f"{verb} {format_count(counts[subscription.pk], 'delivery')}."
            self.log_change(request, subscription, message)
        return subscriptions

    def _format_links(self, subscriptions: list[Subscription]) -> str:
        links = [(self.build_url(Subscription, "change", row.pk), row) for row in subscriptions]
        return format_html_join(", ", '<a href="{}">{}</a>', links)


def _match_event(term: str) -> Q:
    # Ids are often pasted from a tool that writes them in upper case.
    variants = {term, term.lower()}
    return (
        Q(event_id__in=variants)
        | Q(event_key__in=variants)
        | Q(message_id__in=variants)
        | Q(subject__in=[escape_text(variant) for variant in variants])
    )


def _describe_wait(delivery: Delivery) -> str:
    """Describe what a pending delivery is waiting for."""
    subscription = delivery.subscription
    if delivery.is_blocked:
        return "Waiting for an earlier event with the same ordering key"
    if not subscription.enabled:
        return "Waiting until its subscription is resumed"
    delay = delivery.seconds_until_due
    if delay > 0 and delivery.holder is not None:
        return "Being sent"
    if base.is_catching_up(subscription):
        return "Waiting until its subscription's catch-up has finished"
    if subscription.sink == PULL:
        return "Waiting for the customer to read it"
    if not subscription.is_decrypted:
        return "Waiting, because no key in STREAMING_HUB_ENCRYPTION_KEYS decrypts its subscription"
    if (pause := base.get_remaining_pause(subscription)) > max(delay, 0):
        return f"Waiting, because its subscription is paused for another {format_duration(pause)}"
    if delay > 0:
        return f"Failed; the next try is in {format_duration(delay)}"
    if -delay > _OVERDUE_SECONDS:
        return f"Due for {format_duration(-delay)}: there is a backlog, or streaming_hub is stopped"
    return "Due now"


def _format_attempt(
    attempt: Attempt, subscription: Subscription, show_secrets: bool
) -> dict[str, Any]:
    try:
        endpoint, response = attempt.endpoint, attempt.response
        if not show_secrets:
            # Error pages often quote the URL or the headers.
            path_and_query = re.sub(r"^[^/]*//[^/?]*", "", endpoint)
            headers = subscription.headers or {}
            response = _mask_secrets(response, [path_and_query, *headers.values()])
            endpoint = subscription.get_sink().redact_endpoint(endpoint)
    except DecryptionError:
        endpoint = response = "(encrypted under another key)"
    return {
        "number": attempt.number,
        "time": base.format_time(attempt.started_at),
        "endpoint": endpoint,
        "result": attempt.result,
        "duration_ms": attempt.duration_ms,
        "response": response,
    }


def _mask_secrets(text: str, secret_texts: Iterable[str]) -> str:
    """Replace each word of `secret_texts` in `text`, in its plain and percent-encoded forms."""
    forms = [form for secret in secret_texts for form in (secret, unquote(secret), quote(secret))]
    words = set(re.findall(rf"\w{{{_MIN_SECRET_LENGTH},}}", " ".join(forms)))
    for word in sorted(words, key=len, reverse=True):
        text = text.replace(word, "***")
    return text
