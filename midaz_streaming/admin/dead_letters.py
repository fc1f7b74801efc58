"""The dead letters in Django's admin, with the actions replay, discard and purge."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from django.contrib import admin, messages
from django.db import connections, router
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.text import Truncator

from midaz_streaming.admin.base import ReadOnlyAdmin, format_document
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.formatting import format_count
from midaz_streaming.models import DeadLetterEvent
lazy from midaz_streaming import tenancy
lazy from midaz_streaming.consumer.dead_letter_topic import purge_dead_letters
lazy from midaz_streaming.consumer.dead_letters import (
    FORCEABLE_STATES,
    RESOLVED_STATES,
    DeadLetterResolver,
    ReplayError,
    load_message,
)
lazy from midaz_streaming.consumer.records import decode_headers

type Letters = QuerySet[DeadLetterEvent]

# Handlers run inside the request, so a larger selection belongs to `streaming_dlq`.
_MAX_REPLAY_COUNT = 1000
_MAX_REPORTED_ERRORS = 5
_STATE_DESCRIPTIONS = {
    "open": "It can be replayed.",
    "superseded": "A later event of this entity was handled, and a replay would overwrite it.",
    "unverified": "The inbox can't show whether a later event of this entity was handled.",
    "handled": "Its handlers have run.",
    "discarded": "It will not be replayed.",
}


@admin.register(DeadLetterEvent)
class DeadLetterAdmin(ReadOnlyAdmin):
    uses_atomic_requests = False  # Each replay commits separately, as it would in a consumer.
    actions = ("replay", "force_replay", "discard", "purge")
    allowed_lookups = ("resolution__exact",)
    list_display = (
        "get_position",
        "event_key",
        "subject",
        "tenant_id",
        "get_state",
        "get_cause_summary",
        "get_failure_time",
    )
    list_filter = ("resolution",)
    list_per_page = 50  # Each unresolved row costs up to two queries on the inbox.
    search_fields = ("=event_id", "=subject", "=tenant_id", "=event_key")
    search_help_text = "An event id, a subject, a tenant or an event key."
    fields = readonly_fields = (
        "get_state_description",
        "get_cause",
        "get_failure_time",
        "event_key",
        "event_id",
        "subject",
        "tenant_id",
        "group",
        "get_headers",
        "get_payload",
    )

    def get_queryset(self, request: HttpRequest) -> Letters:
        return super().get_queryset(request).defer("record")

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        # The table has every tenant's letters, so a tenant's own admin does not show it.
        connection = connections[router.db_for_write(DeadLetterEvent)]
        is_public = not tenancy.get_tenant_schema(connection)
        return is_public and super().has_view_permission(request, obj)

    def has_replay_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("midaz_streaming.replay_deadletterevent")

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("midaz_streaming.discard_deadletterevent")

    def has_purge_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("midaz_streaming.purge_deadletterevent")

    def get_page_actions(self, obj: DeadLetterEvent) -> dict[str, str]:
        state = DeadLetterResolver().get_state(obj)
        if state in RESOLVED_STATES:
            return {} if obj.is_purged else {"purge": "Purge payload"}
        if state in FORCEABLE_STATES:
            return {"force_replay": "Force replay", "discard": "Discard"}
        return {"replay": "Replay", "discard": "Discard"}

    @admin.display(description="Letter")
    def get_position(self, letter: DeadLetterEvent) -> str:
        return letter.position

    @admin.display(description="State")
    def get_state(self, letter: DeadLetterEvent) -> str:
        state = DeadLetterResolver().get_state(letter).capitalize()
        return f"{state}, purged" if letter.is_purged else state

    @admin.display(description="State")
    def get_state_description(self, letter: DeadLetterEvent) -> str:
        state = DeadLetterResolver().get_state(letter)
        title = state.capitalize()
        if letter.resolved_at is not None:
            title += f" by {letter.resolved_by} at {_format_time(letter.resolved_at)}"
        return f"{title}. {_STATE_DESCRIPTIONS[state]}"

    @admin.display(description="Cause")
    def get_cause(self, letter: DeadLetterEvent) -> str:
        return ": ".join(filter(None, (letter.cause, letter.details.get("error-message"))))

    @admin.display(description="Cause")
    def get_cause_summary(self, letter: DeadLetterEvent) -> str:
        return Truncator(self.get_cause(letter)).chars(100)

    @admin.display(description="First failure")
    def get_failure_time(self, letter: DeadLetterEvent) -> str:
        return _format_time(letter.first_failed_at)

    @admin.display(description="Headers")
    def get_headers(self, letter: DeadLetterEvent) -> str:
        if letter.is_purged:
            return "Purged."
        header_pairs = decode_headers(load_message(letter))
        lines = [name.encode() + b": " + (value or b"") for name, value in header_pairs]
        return format_document(b"\n".join(lines))

    @admin.display(description="Payload")
    def get_payload(self, letter: DeadLetterEvent) -> str:
        if letter.is_purged:
            return "Purged."
        return format_document(load_message(letter).value() or b"")

    @admin.action(description="Replay selected dead letters", permissions=["replay"])
    def replay(self, request: HttpRequest, letters: Letters) -> None:
        self._replay_letters(request, letters, force=False)

    @admin.action(description="Force the replay of selected dead letters", permissions=["replay"])
    def force_replay(self, request: HttpRequest, letters: Letters) -> HttpResponse | None:
        if "confirmed" not in request.POST:
            return self._confirm_action(
                request,
                letters,
                "Replay",
                "A superseded event overwrites the newer state of its entity, and brings back one "
                "that was deleted.",
            )
        self._replay_letters(request, _filter_confirmed(request, letters), force=True)
        return None

    @admin.action(description="Discard selected dead letters", permissions=["discard"])
    def discard(self, request: HttpRequest, letters: Letters) -> HttpResponse | None:
        if "confirmed" not in request.POST:
            explanation = "The handlers will never run on a discarded event."
            return self._confirm_action(request, letters, "Discard", explanation)
        resolver = DeadLetterResolver(request.user.get_username())
        results = [
            resolver.discard_letter(letter) for letter in _filter_confirmed(request, letters)
        ]
        self._report_success(request, "Discarded", results.count(True))
        self.report_skipped(request, results.count(False), "dead letter", "already resolved")
        return None

    @admin.action(description="Purge the payloads of selected dead letters", permissions=["purge"])
    def purge(self, request: HttpRequest, letters: Letters) -> HttpResponse | None:
        if "confirmed" not in request.POST:
            explanation = (
                "The payload, headers and error message of each handled or discarded letter are "
                "deleted from the database and from the dead-letter topic."
            )
            return self._confirm_action(request, letters, "Purge", explanation)
        selected = list(_filter_confirmed(request, letters))
        try:
            purged = purge_dead_letters(selected, DeadLetterResolver(request.user.get_username()))
        except StreamingError as error:
            self.message_user(request, str(error), messages.ERROR)
            return None
        self._report_success(request, "Purged", len(purged))
        reason = "neither handled nor discarded"
        self.report_skipped(request, len(selected) - len(purged), "dead letter", reason)
        return None

    def _replay_letters(self, request: HttpRequest, letters: Letters, *, force: bool) -> None:
        if letters.count() > _MAX_REPLAY_COUNT:
            message = (
                f"Select at most {_MAX_REPLAY_COUNT:,} dead letters, or run streaming_dlq --replay."
            )
            self.message_user(request, message, messages.ERROR)
            return
        resolver = DeadLetterResolver(request.user.get_username())
        replayed_count, skipped_counts, errors = 0, Counter[str](), []
        for letter in letters.order_by("id"):
            try:
                if resolver.replay_letter(letter, force=force):
                    replayed_count += 1
                else:
                    skipped_counts[resolver.get_state(letter)] += 1
            except ReplayError as error:
                errors.append(f"{letter.position} ({Truncator(str(error)).chars(200)})")
        self._report_success(request, "Replayed", replayed_count)
        for state, count in skipped_counts.items():
            self.report_skipped(request, count, "dead letter", state)
        if errors:
            message = (
                f"Could not replay {format_count(len(errors), 'dead letter')}: "
                f"{'; '.join(errors[:_MAX_REPORTED_ERRORS])}."
            )
            self.message_user(request, message, messages.ERROR)

    def _confirm_action(
        self, request: HttpRequest, letters: Letters, verb: str, explanation: str
    ) -> HttpResponse:
        return self.render_confirmation(
            request,
            "admin/midaz_streaming/deadletterevent/confirm.html",
            f"{verb} {format_count(letters.count(), 'dead letter')}?",
            letters,
            verb=verb.lower(),
            explanation=explanation,
            last_id=letters.order_by("-id").values_list("id", flat=True).first(),
        )

    def _report_success(self, request: HttpRequest, verb: str, count: int) -> None:
        if count:
            message = f"{verb} {format_count(count, 'dead letter')}."
            self.message_user(request, message, messages.SUCCESS)


def _filter_confirmed(request: HttpRequest, letters: Letters) -> Letters:
    """Exclude the letters that arrived after "Select all" had shown its confirmation page."""
    last_id = request.POST.get("last_id", "")
    return letters.filter(id__lte=int(last_id)) if last_id.isdecimal() else letters.none()


def _format_time(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"
