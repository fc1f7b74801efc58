"""The outbox's admin pages: the list with its summary and timeline, an event, and the discards."""

from collections import defaultdict
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path
from django.utils.html import format_html

from midaz_streaming.admin.actions import OutboxActionsAdmin, get_admin_lookup
from midaz_streaming.admin.base import (
    CappedPaginator,
    count_up_to_limit,
    format_capped_count,
    format_document,
    replace_nul_in_query,
)
from midaz_streaming.models import OutboxEvent, ParkReason
from midaz_streaming.orm.querysets import bypass_cache
lazy from midaz_streaming import tenancy
lazy from midaz_streaming.contract.catalog import catalog
lazy from midaz_streaming.formatting import format_count, format_duration
lazy from midaz_streaming.ops.backlog import (
    BACKLOG_COUNT_LIMIT,
    count_parked,
    diagnose_delivery,
    measure_backlog,
)
lazy from midaz_streaming.ops.lookup import (
    MAX_TIMELINE_EVENTS,
    Timeline,
    TimelineEvent,
    filter_later_rows,
    find_blocker,
    is_awaiting_hook,
)
lazy from midaz_streaming.ops.problems import PARK_REMEDIES
lazy from midaz_streaming.outbox.record import OutboxStatus
lazy from midaz_streaming.outbox.repository import (
    filter_by_status,
    filter_waiting,
    is_draft,
    is_parked,
)

_DISCARDS_PER_PAGE = 100


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [
            ("parked", "Parked"),
            ("waiting", "Waiting"),
            ("blocked", "Waiting behind a parked event"),
            ("failing", "Waiting after a failed attempt"),
        ]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        # Only parked rows have a reason, and unlike the reason, the status is indexed.
        default_state = "parked" if request.GET.get("reason__exact") else None
        match self.value() or default_state:
            case "parked":
                return filter_by_status(queryset, OutboxStatus.PARKED)
            case "waiting":
                return filter_waiting(queryset)
            case "blocked":
                return filter_by_status(queryset, OutboxStatus.BLOCKED)
            case "failing":
                return filter_waiting(queryset).filter(attempts__gt=0).exclude(last_error="")
        return queryset


class EventKeyFilter(admin.SimpleListFilter):
    title, parameter_name = "event", "key"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        event_keys = sorted({event_type.event_key for event_type in catalog.values()})
        return [(event_key, event_key) for event_key in event_keys]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not (event_key := self.value()):
            return queryset
        # Event keys are ASCII, and a database with another encoding rejects other characters.
        return queryset.filter(event_key=event_key) if event_key.isascii() else queryset.none()


@admin.register(OutboxEvent)
class OutboxEventAdmin(OutboxActionsAdmin):
    change_form_template = "admin/midaz_streaming/outboxevent/change_form.html"
    list_display = ("event_key", "get_state", "get_subject", "get_tenant", "get_age")
    list_filter = (StateFilter, "reason", EventKeyFilter)
    allowed_lookups = ("state", "reason__exact", "key", "ordering_key")
    ordering = ("id",)
    search_fields = ("event_id",)
    search_help_text = "An event's id, a tenant, or a subject such as a transaction's id."

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        fields = ["get_state"]
        if obj.last_error:
            fields.append("last_error")
        fields.append("get_remedy")
        if is_parked(obj):
            fields.append("get_later_events")
        fields += ["get_queued_at", "event_id", "get_subject", "get_tenant"]
        if obj.row_key:
            fields.append("get_changed_row")
        return [*fields, "topic", "get_partition_key", "get_headers", "get_payload"]

    def get_page_actions(self, obj: OutboxEvent) -> dict[str, str]:
        return {"requeue": "Requeue", "discard": "Discard"} if is_parked(obj) else {}

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.discarded_view)
        name = "midaz_streaming_outboxevent_discarded"
        return [path("discarded/", view, name=name), *super().get_urls()]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return get_admin_lookup().get_rows()

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        if not (term := search_term.strip()):
            return queryset, False
        # Django calls this several times for one page, and a search scans the outbox.
        if "streaming_search" not in vars(request):
            vars(request)["streaming_search"] = get_admin_lookup().search_events(term)
        return queryset & vars(request)["streaming_search"].rows, False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        # The template calls these functions, so an action does not pay for them.
        context = {
            "title": "Outbox",
            "get_summary": self._build_summary,
            "get_timeline": lambda: self._build_timeline_context(request),
        }
        return super().changelist_view(request, context | (extra_context or {}))

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if self.has_view_permission(request) and not self.get_object(request, object_id):
            message = (
                "That event is not in the outbox any more. Search for its subject to see whether "
                "it was delivered or discarded."
            )
            self.message_user(request, message, messages.INFO)
            return HttpResponseRedirect(self.build_url(OutboxEvent, "changelist"))
        return super().change_view(request, object_id, *args, **kwargs)

    def discarded_view(self, request: HttpRequest) -> HttpResponse:
        """List the discards in the event log."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        replace_nul_in_query(request)
        term = request.GET.get("q", "").strip()
        paginator = CappedPaginator(get_admin_lookup().search_discards(term), _DISCARDS_PER_PAGE)
        page = paginator.get_page(request.GET.get("p"))
        context = {
            "title": "Discarded events",
            "q": term,
            "page": page,
            "total": format_capped_count(paginator.count),
            "events": [_describe_event(TimelineEvent.from_entry(entry)) for entry in page],
        }
        template = "admin/midaz_streaming/outboxevent/discarded.html"
        return self.render_page(request, template, context)

    @admin.display(description="Subject")
    def get_subject(self, row: OutboxEvent) -> str:
        return row.envelope.subject or "-"

    @admin.display(description="Tenant")
    def get_tenant(self, row: OutboxEvent) -> str:
        return row.envelope.tenant_id or "-"

    @admin.display(description="State")
    def get_state(self, row: OutboxEvent) -> str:
        if is_draft(row):
            return "Waiting for the request or task that wrote it to end"
        blocker = self._format_blocker(row)
        if is_parked(row):
            state = f"Parked: {row.get_reason_display()}"
            return format_html("{}. It is also behind {}", state, blocker) if blocker else state
        if blocker:
            return format_html("Waiting behind {}", blocker)
        if row.attempts and row.last_error:
            return f"Waiting, after {format_count(row.attempts, 'failed attempt')}"
        return "Waiting"

    @admin.display(description="What to do")
    def get_remedy(self, row: OutboxEvent) -> str:
        if is_parked(row):
            return f"{PARK_REMEDIES[row.reason]} Then requeue."
        if blocker := self._format_blocker(row):
            return format_html("Requeue or discard {}. This one then follows by itself.", blocker)
        if not is_draft(row) and (problem := diagnose_delivery(get_admin_lookup().using)):
            return f"{problem.cause} {problem.remedy}"
        return "Nothing: it will be sent by itself."

    @admin.display(description="Blocks")
    def get_later_events(self, row: OutboxEvent) -> str:
        later_rows = filter_later_rows(row)
        if schema := get_admin_lookup().schema:
            later_rows = later_rows.filter(schema_name=schema)
        if not (count := count_up_to_limit(later_rows)):
            return "No other event"
        return format_html(
            '<a href="{}?ordering_key={}">{} later {}</a>',
            self.build_url(OutboxEvent, "changelist"),
            str(row.ordering_key),
            format_capped_count(count),
            "event" if count == 1 else "events",
        )

    @admin.display(description="Changed row")
    def get_changed_row(self, row: OutboxEvent) -> str:
        return f"{row.model_label} {row.row_key}"

    @admin.display(description="Partition key")
    def get_partition_key(self, row: OutboxEvent) -> str:
        return row.envelope.partition_key or "-"

    @admin.display(description="Headers")
    def get_headers(self, row: OutboxEvent) -> str:
        return format_document(row.headers.encode())

    @admin.display(description="Payload")
    def get_payload(self, row: Any) -> str:
        if is_awaiting_hook(row):
            return "Hidden, because the payload hook has not redacted it yet."
        return super().get_payload(row)

    def _format_blocker(self, row: OutboxEvent) -> str:
        if (blocker := find_blocker(row)) is None:
            return ""
        if get_admin_lookup().schema not in ("", blocker.schema_name):
            return "a parked event that only the public schema's admin shows"
        url = self.build_url(OutboxEvent, "change", blocker.pk)
        return format_html('<a href="{}">the parked {}</a>', url, blocker.event_key)

    def _build_summary(self) -> dict[str, object]:
        lookup = get_admin_lookup()
        backlog = measure_backlog(lookup.using, BACKLOG_COUNT_LIMIT, schema=lookup.schema)
        summary: dict[str, object] = {
            "parked": format_capped_count(count_parked(backlog), BACKLOG_COUNT_LIMIT),
            "waiting": format_capped_count(backlog.waiting_count, BACKLOG_COUNT_LIMIT),
            "is_tenant_admin": bool(lookup.schema),
            # The ORM would read the tenant's own empty table instead of the shared one.
            "is_shadowed": lookup.schema
            and tenancy.is_per_schema(connections[lookup.using], OutboxEvent),
        }
        if backlog.waiting_count:
            summary["longest_wait"] = format_duration(backlog.oldest_age_seconds)
            summary["problem"] = diagnose_delivery(lookup.using)
        return summary

    def _build_timeline_context(self, request: HttpRequest) -> dict[str, object] | None:
        if "streaming_search" not in vars(request):
            return None
        timeline: Timeline = vars(request)["streaming_search"].timeline
        events = timeline.list_events()
        requeues = _read_requeues(events)
        return {
            "events": [
                _describe_event(event) | {"requeues": requeues[_format_object_repr(event)]}
                for event in events
            ],
            "limit": MAX_TIMELINE_EVENTS if timeline.is_truncated else None,
            "has_full_history": get_admin_lookup().has_full_history,
        }


def _describe_event(event: TimelineEvent) -> dict[str, object]:
    reason_labels = dict(ParkReason.choices)
    return event._asdict() | {
        "park_reason": reason_labels.get(event.park_reason, event.park_reason)
    }


def _format_object_repr(event: TimelineEvent) -> str:
    return str(OutboxEvent(event_key=event.event_key, event_id=event.event_id))


def _read_requeues(events: list[TimelineEvent]) -> defaultdict[str, list[LogEntry]]:
    """Return the admin history's requeues of `events`, by `object_repr`."""
    entries = bypass_cache(LogEntry.objects.all()).filter(
        content_type=ContentType.objects.get_for_model(OutboxEvent),
        action_flag=CHANGE,
        object_repr__in=[_format_object_repr(event) for event in events],
    )
    requeues = defaultdict(list)
    for entry in entries.select_related("user").order_by("id"):
        requeues[entry.object_repr].append(entry)
    return requeues
