"""The pages of subscriptions."""

from collections.abc import Sequence
from time import time
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.decorators import method_decorator
from django.utils.html import format_html, format_html_join
from django.views.decorators.debug import sensitive_post_parameters

from midaz_streaming.admin.base import count_up_to_limit, format_capped_count
from midaz_streaming.db.sql import build_id_list
from midaz_streaming.formatting import format_count, format_duration
from midaz_streaming.hub.admin import base
from midaz_streaming.hub.admin.deliveries import STATE_FILTERS
from midaz_streaming.hub.admin.forms import EDITABLE_FIELDS, CatchUpForm, SubscriptionForm
from midaz_streaming.hub.encryption import EncryptedTextField
from midaz_streaming.hub.models import DELIVERY_STATES, Delivery, Subscription, normalize_patterns
from midaz_streaming.hub.sinks import WEBHOOK
from midaz_streaming.hub.sinks.base import ENDPOINT_FIELDS
lazy from midaz_streaming.hub import catch_up
lazy from midaz_streaming.hub.probe import send_test_events
lazy from midaz_streaming.hub.repository import build_time
lazy from midaz_streaming.hub.sinks.aws import compute_external_id

type Selection = QuerySet[Subscription]

# The request waits for the results of these tests.
MAX_TEST_COUNT = 20
_SUMMARY_FIELDS = ("get_status", "get_last_failure", "get_delivery_counts")


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(state, state.title()) for state in ("active", "failing", "disabled")]

    def queryset(self, request: HttpRequest, queryset: Selection) -> Selection:
        is_working = Q(failing_since=None, paused_until__lte=build_time(queryset.db))
        conditions = {
            "active": Q(enabled=True) & is_working,
            "failing": Q(enabled=True) & ~is_working,
            "disabled": Q(enabled=False),
        }
        return queryset.filter(conditions.get(self.value() or "", Q()))


@admin.register(Subscription)
class SubscriptionAdmin(base.HubAdmin):
    form = SubscriptionForm
    formfield_overrides = {
        EncryptedTextField: {"widget": forms.TextInput({"class": "vLargeTextField"})}
    }
    list_display = (
        "get_tenant",
        "get_label",
        "sink",
        "get_destination",
        "get_patterns",
        "get_state",
    )
    list_filter = (StateFilter, "sink")
    allowed_lookups = ("state", "sink__exact")
    search_fields = ("tenant_id",)
    search_help_text = "Part of a tenant, a name or an endpoint."
    actions = (
        "send_test_event",
        "resume",
        "disable",
        "replay_since",
        "cancel_catch_up",
        "rotate_secret",
        "revoke_old_secrets",
    )

    class Media:
        js = ["midaz_streaming_hub/unsaved_changes.js"]

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        is_readable = obj is None or obj.is_decrypted
        return is_readable and super().has_change_permission(request, obj)

    @method_decorator(sensitive_post_parameters(*ENDPOINT_FIELDS))
    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().changeform_view(request, *args, **kwargs)

    def get_queryset(self, request: HttpRequest) -> Selection:
        return super().get_queryset(request).select_related("catch_up")

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        summary = [] if obj is None else list(_SUMMARY_FIELDS)
        if obj is not None and obj.get_catch_up():
            summary.append("get_catch_up")
        if obj is not None and not self.has_change_permission(request, obj):
            visible = ["tenant_id", "name", "get_patterns", "source", "sink", "get_destination"]
            return [(None, {"fields": summary + visible})]
        main_fields = [*summary, "tenant_id", "name", "event_types", "source", "sink", "endpoint"]
        main_fields += ["keep_unknown", "version"]
        if obj is not None and obj.sink == WEBHOOK:
            main_fields.append("get_signing_secret")
        sections = {
            "Headers and certificates": [
                "headers",
                "client_certificate",
                "client_key",
                "ca_certificate",
            ],
            "AWS role": ["role_arn"] if obj is None else ["role_arn", "get_external_id"],
        }
        collapsed = [
            (title, {"fields": names, "classes": ["collapse"]}) for title, names in sections.items()
        ]
        return [(None, {"fields": main_fields}), *collapsed]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        if obj is None:
            return ()
        # The stored deliveries belong to the tenant, so `tenant_id` never changes.
        computed = ("get_patterns", "get_destination", "get_signing_secret", "get_external_id")
        return (*_SUMMARY_FIELDS, "get_catch_up", *computed, "tenant_id")

    def get_search_results(
        self, request: HttpRequest, queryset: Selection, search_term: str
    ) -> tuple[Selection, bool]:
        if terms := search_term.split():
            search = base.SubscriptionSearch(request, queryset.db)
            ids = set.intersection(*map(search.find_ids, terms))
            queryset = queryset.filter(id__in=build_id_list(ids))
        return queryset, False

    def save_model(self, request: HttpRequest, obj: Subscription, form: Any, change: bool) -> None:
        # Only the form's fields, so that a rotation or a hub's own update is not overwritten.
        obj.save(update_fields=EDITABLE_FIELDS if change else None)
        if not change or set(ENDPOINT_FIELDS).isdisjoint(form.changed_data):
            return
        if not obj.enabled:
            message = "The subscription is still disabled. Resume it to send to the new endpoint."
            self.message_user(request, message, messages.WARNING)
        elif pending_count := obj.resume():
            self.message_user(request, _describe_pending(pending_count))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """Count the deliveries that are deleted too, since there may be too many to list."""
        deliveries = Delivery.objects.filter(subscription__in=objs)
        pending = deliveries.filter(DELIVERY_STATES["pending"])
        counts = {
            "subscriptions": len(objs),
            "deliveries": deliveries.count(),
            "deliveries among them that will never be sent": pending.count(),
        }
        return list(map(str, objs)), counts, set(), []

    @admin.display(description="Tenant", ordering="tenant_id")
    def get_tenant(self, subscription: Subscription) -> str:
        return subscription.tenant_id

    @admin.display(description="Subscription", ordering="id")
    def get_label(self, subscription: Subscription) -> str:
        return subscription.label

    @admin.display(description="Endpoint")
    def get_destination(self, subscription: Subscription) -> str:
        return subscription.destination

    @admin.display(description="Event types")
    def get_patterns(self, subscription: Subscription) -> str:
        return ", ".join(normalize_patterns(subscription.event_types))

    @admin.display(description="State")
    def get_state(self, subscription: Subscription) -> str:
        return base.describe_state(subscription)

    @admin.display(description="State")
    def get_status(self, subscription: Subscription) -> str:
        state = base.describe_state(subscription)
        if not subscription.is_decrypted or not _needs_resume(subscription):
            return state
        outlook = "The hub will try again" if subscription.enabled else "Its deliveries are kept"
        return f"{state}. {outlook}. Once the endpoint works, Resume sends them all at once."

    @admin.display(description="Last failure")
    def get_last_failure(self, subscription: Subscription) -> str:
        retrying = _filter_deliveries(subscription, "retrying").order_by("-due")
        return retrying.values_list("last_error", flat=True).first() or "None that awaits a retry"

    @admin.display(description="Deliveries")
    def get_delivery_counts(self, subscription: Subscription) -> str:
        url = self.build_url(Delivery, "changelist")
        links = []
        for state in ("pending", "retrying", "blocked", "refused", "skipped", "delivered"):
            count = count_up_to_limit(_filter_deliveries(subscription, state))
            links.append((url, subscription.pk, state, format_capped_count(count)))
        return format_html_join(", ", '<a href="{0}?subscription={1}&state={2}">{3} {2}</a>', links)

    @admin.display(description="Catch-up")
    def get_catch_up(self, subscription: Subscription) -> str:
        latest = subscription.get_catch_up()
        if latest is None:
            return ""
        events = (
            f"{format_count(latest.event_count, 'event')} since {base.format_time(latest.since)}"
        )
        if latest.is_finished:
            return f"Finished: queued {events}."
        if latest.last_error:
            return f"Failed, and will be tried again: {latest.last_error}"
        return f"Queued {events} so far. A running hub sends them once it has read them all."

    @admin.display(description="Signing secret")
    def get_signing_secret(self, subscription: Subscription) -> str:
        note = ""
        if old_secrets := subscription.get_old_secrets():
            duration = format_duration(max(old_secrets.values()) - time())
            count = format_count(len(old_secrets), "old secret")
            note = f"Also signing: {count}, for up to {duration} more."
        template = "<details><summary>Show</summary><code>{}</code></details>{}"
        return format_html(template, subscription.secret, note)

    @admin.display(description="External id")
    def get_external_id(self, subscription: Subscription) -> str:
        return compute_external_id(subscription.tenant_id)

    def get_page_actions(self, obj: Subscription) -> dict[str, str]:
        if not obj.is_decrypted:
            return {}
        actions = {"send_test_event": "Send a test event"}
        if _needs_resume(obj) or _filter_deliveries(obj, "retrying").exists():
            actions["resume"] = "Resume"
        if obj.enabled:
            actions["disable"] = "Disable"
        if base.is_catching_up(obj):
            actions["cancel_catch_up"] = "Cancel the catch-up"
        else:
            actions["replay_since"] = "Send past events"
        if obj.sink == WEBHOOK:
            actions["rotate_secret"] = "Rotate the secret"
        if obj.get_old_secrets():
            actions["revoke_old_secrets"] = "Revoke the old secrets"
        return actions

    @admin.action(description="Send a test event to selected subscriptions", permissions=["change"])
    def send_test_event(self, request: HttpRequest, queryset: Selection) -> None:
        subscriptions = list(queryset[: MAX_TEST_COUNT + 1])
        if len(subscriptions) > MAX_TEST_COUNT:
            message = f"Nothing was sent. Select at most {MAX_TEST_COUNT} subscriptions to test."
            self.message_user(request, message, messages.ERROR)
            return
        for subscription, result in zip(
            subscriptions, send_test_events(subscriptions), strict=True
        ):
            outcome, level = f"succeeded: {result.text}.", messages.SUCCESS
            if not result.delivered:
                outcome, level = f"failed: {result.text.rstrip('.')}.", messages.ERROR
            elif not subscription.enabled or base.get_remaining_pause(subscription):
                outcome += " Other events wait until you resume it."
                level = messages.WARNING
            self.message_user(request, f"The test of {subscription} {outcome}", level)

    @admin.action(description="Resume selected subscriptions", permissions=["change"])
    def resume(self, request: HttpRequest, queryset: Selection) -> None:
        pending_count = sum(subscription.resume() for subscription in queryset)
        self._report_change(request, list(queryset), "Resumed", _describe_pending(pending_count))

    @admin.action(description="Disable selected subscriptions", permissions=["change"])
    def disable(self, request: HttpRequest, queryset: Selection) -> None:
        enabled = [subscription for subscription in queryset if subscription.enabled]
        for subscription in enabled:
            subscription.disable()
        self._report_change(request, enabled, "Disabled", "Deliveries are kept until you resume.")
        self.report_skipped(
            request, len(queryset) - len(enabled), "subscription", "already disabled"
        )

    @admin.action(description="Send past events to selected subscriptions", permissions=["change"])
    def replay_since(self, request: HttpRequest, queryset: Selection) -> HttpResponse | None:
        subscriptions = list(queryset)
        sources = {subscription.source for subscription in subscriptions}
        try:
            history = catch_up.read_kafka_history(sources.pop() if len(sources) == 1 else "")
        except catch_up.CatchUpError as error:
            self.message_user(request, f"Nothing was queued. {error}", messages.ERROR)
            return None
        form = CatchUpForm(request.POST if "confirmed" in request.POST else None)
        if not form.is_valid():
            return self.render_confirmation(
                request,
                "admin/midaz_streaming_hub/catch_up.html",
                f"Send past events to {format_count(len(subscriptions), 'subscription')}?",
                subscriptions,
                form=form,
                history=str(history),
                time_zone=timezone.get_current_timezone_name(),
            )
        for subscription in subscriptions:
            catch_up.request_catch_up(subscription, form.cleaned_data["since"])
        advice = f"A running hub will queue and send the events. {history}"
        self._report_change(request, subscriptions, "Started a catch-up for", advice)
        return None

    @admin.action(
        description="Cancel the catch-up of selected subscriptions", permissions=["change"]
    )
    def cancel_catch_up(self, request: HttpRequest, queryset: Selection) -> None:
        canceled = [
            subscription for subscription in queryset if catch_up.cancel_catch_up(subscription)
        ]
        advice = "The events that were already queued will be sent."
        self._report_change(request, canceled, "Canceled the catch-up of", advice)
        self.report_skipped(
            request, len(queryset) - len(canceled), "subscription", "not catching up"
        )

    @admin.action(
        description="Rotate the secrets of selected subscriptions", permissions=["change"]
    )
    def rotate_secret(self, request: HttpRequest, queryset: Selection) -> None:
        subscriptions = self._list_decrypted(request, queryset)
        webhooks = [subscription for subscription in subscriptions if subscription.sink == WEBHOOK]
        rotated = []
        for subscription in webhooks:
            try:
                subscription.rotate_secret()
                rotated.append(subscription)
            except ValidationError as error:
                message = f"Did not rotate {subscription}: {error.message}"
                self.message_user(request, message, messages.ERROR)
        advice = (
            "The old secret signs too for 24 hours. Before then, give the customer the new one, "
            "from the subscription's page."
        )
        self._report_change(request, rotated, "Rotated the secret of", advice)
        skipped_count = len(subscriptions) - len(webhooks)
        self.report_skipped(request, skipped_count, "subscription", "only a webhook has a secret")

    @admin.action(
        description="Revoke the old secrets of selected subscriptions", permissions=["change"]
    )
    def revoke_old_secrets(self, request: HttpRequest, queryset: Selection) -> HttpResponse | None:
        subscriptions = self._list_decrypted(request, queryset)
        rotated = [subscription for subscription in subscriptions if subscription.get_old_secrets()]
        if rotated and "confirmed" not in request.POST:
            title = f"Revoke the old secrets of {format_count(len(rotated), 'subscription')}?"
            template = "admin/midaz_streaming_hub/revoke.html"
            return self.render_confirmation(request, template, title, rotated)
        for subscription in rotated:
            subscription.revoke_old_secrets()
        advice = "Only the newest signs now."
        self._report_change(request, rotated, "Revoked the old secrets of", advice)
        skipped_count = len(subscriptions) - len(rotated)
        self.report_skipped(request, skipped_count, "subscription", "no old secret still signs")
        return None

    def _list_decrypted(self, request: HttpRequest, queryset: Selection) -> list[Subscription]:
        decrypted = [subscription for subscription in queryset if subscription.is_decrypted]
        reason = "no key in STREAMING_HUB_ENCRYPTION_KEYS decrypts the secret"
        self.report_skipped(request, len(queryset) - len(decrypted), "subscription", reason)
        return decrypted

    def _report_change(
        self, request: HttpRequest, changed: Sequence[Subscription], verb: str, advice: str
    ) -> None:
        for subscription in changed:
            self.log_change(request, subscription, f"{verb} the subscription.")
        if changed:
            message = f"{verb} {format_count(len(changed), 'subscription')}. {advice}"
            self.message_user(request, message, messages.SUCCESS)


def _needs_resume(subscription: Subscription) -> bool:
    is_paused = base.get_remaining_pause(subscription) > 0
    return not subscription.enabled or subscription.failing_since is not None or is_paused


def _filter_deliveries(subscription: Subscription, state: str) -> QuerySet[Delivery]:
    deliveries = Delivery.objects.using(subscription.get_database())
    return deliveries.filter(STATE_FILTERS[state].condition, subscription=subscription)


def _describe_pending(pending_count: int) -> str:
    if not pending_count:
        return "No delivery was waiting."
    return f"A running hub will now try {format_count(pending_count, 'delivery')}."
