"""The requeue and discard actions of the outbox admin, and the messages that report them."""

import re
from functools import partial
from typing import Any, NamedTuple

from django import forms
from django.contrib import admin, messages
from django.db import connections, router
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.text import Truncator

from midaz_streaming.admin.base import COUNT_LIMIT, QueueAdmin
from midaz_streaming.models import OutboxEvent, ParkReason
lazy from midaz_streaming import tenancy
lazy from midaz_streaming.capture.write_context import WriteContext
lazy from midaz_streaming.contract import headers
lazy from midaz_streaming.contract.serialization import InvalidEvent
lazy from midaz_streaming.db.sql import build_id_list
lazy from midaz_streaming.formatting import format_count
lazy from midaz_streaming.mapping.declarations import list_tracked_models
lazy from midaz_streaming.ops.backlog import diagnose_delivery
lazy from midaz_streaming.ops.lookup import EventLookup
lazy from midaz_streaming.ops.problems import PARK_REMEDIES
lazy from midaz_streaming.ops.requeue import (
    Outcome,
    discard_events,
    find_other_tenants,
    requeue_events,
    wait_for_outcome,
)
lazy from midaz_streaming.outbox.record import OutboxStatus
lazy from midaz_streaming.outbox.repository import filter_by_status, filter_waiting

# How long a requeue waits for the broker's acknowledgement.
OUTCOME_TIMEOUT_SECONDS = 5
MAX_EVENTS_PER_ACTION = COUNT_LIMIT
_MAX_ERROR_LENGTH = 200
_TEMPLATE_DIRECTORY = "admin/midaz_streaming/outboxevent"
# Forms post "PRIMARY_KEY:EVENT_ID" for each event, to identify those whose rows are gone by then.
_EVENT_REFERENCE = re.compile(r"\b([0-9]{1,18}):([!-~]+)")


def get_admin_lookup() -> EventLookup:
    """Return the events that the admin shows: in a tenant's schema, only that tenant's.

    They are in the database that the first tracked model is written to.
    """
    models = [tracked.model for tracked in list_tracked_models()]
    using = router.db_for_write(models[0] if models else OutboxEvent)
    return EventLookup(using, tenancy.get_tenant_schema(connections[using]))


class TenantForm(forms.Form):
    """Asks for the tenant of the events in `rows` that have none."""

    tenant = forms.CharField(required=False, empty_value=None)
    # The tenant that the last warning was about. Posting it again confirms that tenant.
    warned_tenant = forms.CharField(required=False)

    def __init__(self, data: Any, rows: list[OutboxEvent]) -> None:
        super().__init__(data)
        self._rows = rows
        self.other_tenants: list[str] = []

    def clean_tenant(self) -> str | None:
        tenant: str | None = self.cleaned_data["tenant"]
        if tenant is None:
            return None
        lookup = get_admin_lookup()
        if lookup.schema:  # One tenant's staff must not send events to another's consumers.
            own_tenant = WriteContext.capture_current(connections[lookup.using]).tenant
            if tenant != own_tenant:
                hint = f"Here, the tenant can only be {own_tenant}. " if own_tenant else ""
                raise forms.ValidationError(f"{hint}The public schema's admin can give any tenant.")
        try:
            headers.validate_header(headers.TENANT, tenant)
        except InvalidEvent as error:
            raise forms.ValidationError(f"No event can have this tenant: {error}.") from None
        if not lookup.schema:  # A tenant's staff must not learn the names of other tenants.
            self.other_tenants = find_other_tenants(lookup.using, self._rows, tenant)
        return tenant

    def is_confirmed(self) -> bool:
        """Whether the tenant is valid, and any conflict with related events was acknowledged."""
        if not self.is_valid():
            return False
        was_warned = self.cleaned_data["warned_tenant"] == self.cleaned_data["tenant"]
        return was_warned or not self.other_tenants


class _Selection(NamedTuple):
    """The events that an action was asked to handle."""

    parked_rows: list[OutboxEvent]
    # The event ids of those, and of the other selected events that the page showed.
    event_ids: dict[int, str]
    # Selected events that the action leaves alone, by reason.
    skipped_counts: dict[str, int]


class OutboxActionsAdmin(QueueAdmin):
    """Adds the requeue and discard actions, each under its own permission."""

    actions = ("requeue", "discard")
    # An event is sent only after its requeue has committed.
    uses_atomic_requests = False

    def has_requeue_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("midaz_streaming.requeue_outboxevent")

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("midaz_streaming.discard_outboxevent")

    @admin.action(description="Requeue selected parked events", permissions=["requeue"])
    def requeue(self, request: HttpRequest, queryset: QuerySet[OutboxEvent]) -> HttpResponse | None:
        selection = _read_selection(request, queryset)
        tenant, conflict_note = None, ""
        if tenantless := [row for row in selection.parked_rows if not row.envelope.tenant_id]:
            form = TenantForm(request.POST if "confirmed" in request.POST else None, tenantless)
            if not form.is_confirmed():
                title = f"Give {format_count(len(tenantless), 'event')} a tenant"
                return self._confirm(request, "requeue", title, selection, tenantless, form=form)
            tenant = form.cleaned_data["tenant"]
            if form.other_tenants:
                conflict_note = f", although related events have {form.other_tenants!a}"

        def log_requeue(row: OutboxEvent) -> None:
            # In ASCII, which a database of any encoding can store.
            gets_tenant = tenant and not row.envelope.tenant_id
            note = f" with the tenant {tenant!a}{conflict_note}" if gets_tenant else ""
            self.log_change(request, row, f"Requeued{note}.")

        row_ids = [row.id for row in selection.parked_rows]
        requeue_events(queryset.db, row_ids, tenant, request.user.get_username(), log_requeue)
        outcome = wait_for_outcome(queryset.db, selection.event_ids, OUTCOME_TIMEOUT_SECONDS)
        self._report_skipped_events(request, selection.skipped_counts, outcome)
        self._report_requeue(request, queryset.db, outcome)
        return None

    @admin.action(description="Discard selected parked events", permissions=["discard"])
    def discard(self, request: HttpRequest, queryset: QuerySet[OutboxEvent]) -> HttpResponse | None:
        selection = _read_selection(request, queryset)
        parked_rows = selection.parked_rows
        if parked_rows and "confirmed" not in request.POST:
            title = f"Discard {format_count(len(parked_rows), 'event')} for good?"
            return self._confirm(request, "discard", title, selection, parked_rows)
        row_ids = [row.id for row in parked_rows]
        discarded_ids = discard_events(queryset.db, row_ids, request.user.get_username())
        other_ids = {
            row_id: event_id
            for row_id, event_id in selection.event_ids.items()
            if row_id not in discarded_ids
        }
        outcome = wait_for_outcome(queryset.db, other_ids)
        skipped_counts = selection.skipped_counts | {
            "already delivered": outcome.delivered_count,
            "not in the outbox any more": outcome.removed_count,
        }
        skipped_counts["not parked"] += len(outcome.waiting) + len(outcome.blocked)
        self._report_skipped_events(request, skipped_counts, outcome)
        if discarded_ids:
            message = format_html(
                'Discarded {}, now listed under <a href="{}">Discarded events</a>.',
                format_count(len(discarded_ids), "event"),
                self.build_url(OutboxEvent, "discarded"),
            )
            self.message_user(request, message, messages.SUCCESS)
        return None

    def _confirm(
        self,
        request: HttpRequest,
        action: str,
        title: str,
        selection: _Selection,
        listed_rows: list[OutboxEvent],
        **context: object,
    ) -> HttpResponse:
        ids = " ".join(f"{row.id}:{row.event_id}" for row in selection.parked_rows)
        template = f"{_TEMPLATE_DIRECTORY}/{action}.html"
        return self.render_confirmation(request, template, title, listed_rows, ids=ids, **context)

    def _report_skipped_events(
        self, request: HttpRequest, skipped_counts: dict[str, int], outcome: Outcome
    ) -> None:
        for reason, count in skipped_counts.items():
            self.report_skipped(request, count, "event", reason)
        for actor, count in outcome.discard_counts_by_actor.items():
            self.report_skipped(request, count, "event", f"already discarded by {actor}")

    def _report_requeue(self, request: HttpRequest, using: str, outcome: Outcome) -> None:
        add_message = partial(self.message_user, request)
        list_url = self.build_url(OutboxEvent, "changelist")
        if outcome.delivered_count:
            events = format_count(outcome.delivered_count, "event")
            add_message(f"The broker accepted {events}.", messages.SUCCESS)
        if outcome.removed_count:
            events = format_count(outcome.removed_count, "event")
            add_message(f"Removed {events}: the change had nothing to publish.", messages.SUCCESS)
        for reason in ParkReason:
            if rows := [row for row in outcome.parked if row.reason == reason]:
                message = format_html(
                    'Could not send <a href="{url}?reason__exact={reason}">{events}</a>. '
                    "Still parked: {label}. {article} error was “{error}”. {remedy}",
                    url=list_url,
                    reason=reason.value,
                    events=format_count(len(rows), "event"),
                    label=reason.label,
                    article="The first" if len(rows) > 1 else "The",
                    error=Truncator(rows[0].last_error).chars(_MAX_ERROR_LENGTH),
                    remedy=PARK_REMEDIES[reason],
                )
                add_message(message, messages.ERROR)
        if outcome.blocked:
            message = format_html(
                'Waiting: <a href="{}?state=blocked">{}</a> that will not be sent until you '
                "requeue or discard an earlier parked event.",
                list_url,
                format_count(len(outcome.blocked), "event"),
            )
            add_message(message, messages.WARNING)
        if outcome.waiting:
            problem = diagnose_delivery(using)
            advice = f" {problem.cause} {problem.remedy}" if problem else ""
            add_message(
                f"Waiting: {format_count(len(outcome.waiting), 'event')} that the broker has not "
                f"accepted yet. Reload the page to see the result.{advice}",
                messages.WARNING,
            )


def _read_selection(request: HttpRequest, queryset: QuerySet[OutboxEvent]) -> _Selection:
    parked = filter_by_status(queryset, OutboxStatus.PARKED)
    selected_ids = set(request.POST.getlist("_selected_action"))
    event_ids = {
        row_id: event_id
        for row_id, event_id in _parse_references(request, "listed").items()
        if str(row_id) in selected_ids
    }
    rows, surplus_reason = parked, f"an action takes {MAX_EVENTS_PER_ACTION:,}, so run it again"
    if confirmed_ids := _parse_references(request, "ids"):
        # "Select all" would also match events that were parked while the question was shown.
        rows = parked.filter(id__in=build_id_list(confirmed_ids))
        if len(confirmed_ids) < MAX_EVENTS_PER_ACTION:
            surplus_reason = "parked after you were asked"
    parked_rows = list(rows.order_by("id")[:MAX_EVENTS_PER_ACTION])
    event_ids |= confirmed_ids | {row.id: row.event_id for row in parked_rows}
    waiting = filter_waiting(queryset).exclude(id__in=list(event_ids))
    skipped_counts = {
        surplus_reason: parked.count() - len(parked_rows),
        "not parked": waiting.count(),
    }
    return _Selection(parked_rows, event_ids, skipped_counts)


def _parse_references(request: HttpRequest, field_name: str) -> dict[int, str]:
    references = _EVENT_REFERENCE.findall(request.POST.get(field_name, ""))
    return {int(row_id): event_id for row_id, event_id in references}
