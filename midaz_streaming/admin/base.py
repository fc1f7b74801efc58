"""Base classes and formatting helpers for the outbox, dead-letter and hub admins."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from itertools import product
from time import time
from typing import TYPE_CHECKING, Any, ClassVar

from django.contrib import admin, messages
from django.core.paginator import Paginator
from django.db import connections, router, transaction
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, reverse
from django.utils.html import format_html
lazy import msgspec

from midaz_streaming.models import QueuedModel
lazy from midaz_streaming.formatting import format_count, format_duration

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

# A list counts at most this many rows, which bounds the cost of a page.
COUNT_LIMIT = 10_000
_MAX_CONFIRMATION_ROWS = 10
_MAX_DOCUMENT_BYTES = 2 * 1024 * 1024
_SELECTION_FIELDS = ("action", "index", "select_across", "_selected_action", "_back_to", "listed")
_ASCII_SUBSTITUTE = "\x1a"


class ActionsAdmin(ModelAdmin):
    """A model admin that also offers the list's actions on each object's page."""

    change_form_template = "admin/midaz_streaming/actions_change_form.html"
    # Django allows a URL to filter by any column, which would disclose a secret by prefix search.
    allowed_lookups: ClassVar[tuple[str, ...]] = ()
    # False opts these pages out of `ATOMIC_REQUESTS`, so that an action can commit in steps.
    uses_atomic_requests: ClassVar[bool] = True

    class Media:
        css = {"all": ["midaz_streaming/admin.css"]}
        js = ["midaz_streaming/admin.js"]

    def get_page_actions(self, obj: Any) -> dict[str, str]:
        """Map the name of each action that applies to `obj` to the label of its button."""
        return {}

    def get_urls(self) -> list[URLPattern]:
        urls = super().get_urls()
        if not self.uses_atomic_requests:
            for url, alias in product(urls, connections):
                url.callback = transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        return lookup in self.allowed_lookups

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        # A replica may not have the result of an action yet.
        return super().get_queryset(request).using(router.db_for_write(self.model))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        replace_nul_in_query(request)
        return super().changelist_view(request, extra_context)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if context["original"] is not None and not context["is_popup"]:
            permitted_actions = self.get_actions(request)
            context["page_actions"] = [
                (name, label)
                for name, label in self.get_page_actions(context["original"]).items()
                if name in permitted_actions
            ]
        return super().render_change_form(request, context, *args, **kwargs)

    def response_action(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        response = super().response_action(request, *args, **kwargs)
        if response is None or isinstance(response, HttpResponseRedirect):
            return HttpResponseRedirect(self._get_return_url(request))
        return response

    def render_confirmation(
        self,
        request: HttpRequest,
        template: str,
        title: str,
        rows: Sequence[Model] | QuerySet[Any],
        **context: Any,
    ) -> HttpResponse:
        """Render a form that posts the same action and selection again, with `confirmed` set."""
        row_count = rows.count() if isinstance(rows, QuerySet) else len(rows)
        context |= {
            "title": title,
            "rows": rows[:_MAX_CONFIRMATION_ROWS],
            "unlisted_count": max(0, row_count - _MAX_CONFIRMATION_ROWS),
            "selection": [
                (name, value) for name in _SELECTION_FIELDS for value in request.POST.getlist(name)
            ],
            "return_url": self._get_return_url(request),
        }
        return self.render_page(request, template, context)

    def render_page(
        self, request: HttpRequest, template: str, context: dict[str, Any]
    ) -> HttpResponse:
        """Render `template` with the context that the admin's base templates need."""
        request.current_app = self.admin_site.name
        defaults = self.admin_site.each_context(request) | {"opts": self.opts, "media": self.media}
        return TemplateResponse(request, template, defaults | context)

    def report_skipped(self, request: HttpRequest, count: int, noun: str, reason: str) -> None:
        """Show a warning that an action skipped `count` objects, unless `count` is zero."""
        if count > 0:
            message = f"Skipped {format_count(count, noun)}: {reason}."
            self.message_user(request, message, messages.WARNING)

    def build_url(self, model: type[Model], page: str, *args: object) -> str:
        """Return the URL of one of `model`'s admin pages, such as "changelist" or "change"."""
        name = f"admin:{model._meta.app_label}_{model._meta.model_name}_{page}"
        return reverse(name, args=args, current_app=self.admin_site.name)

    def _get_return_url(self, request: HttpRequest) -> str:
        """Return the page of the object where the action started, or the list if it is gone."""
        object_id = request.POST.get("_back_to", "")
        if object_id.isdecimal() and self.get_object(request, object_id):
            return self.build_url(self.model, "change", object_id)
        return request.get_full_path()


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    """A paginator that counts at most `COUNT_LIMIT` rows."""

    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        return count_up_to_limit(rows)


class ReadOnlyAdmin(ActionsAdmin):
    """An admin without add, change or delete, whose list never scans or sorts the whole table."""

    paginator = CappedPaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    sortable_by = ()

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class QueueAdmin(ReadOnlyAdmin):
    """A read-only admin for a `QueuedModel`."""

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).defer("body")

    @admin.display(description="Queued")
    def get_age(self, row: QueuedModel) -> str:
        return f"{format_duration(time() - row.created / 1000)} ago"

    @admin.display(description="Queued")
    def get_queued_at(self, row: QueuedModel) -> str:
        created_at = datetime.fromtimestamp(row.created / 1000, UTC)
        return f"{self.get_age(row)}, at {created_at:%Y-%m-%d %H:%M:%S} UTC"

    @admin.display(description="Payload")
    def get_payload(self, row: QueuedModel) -> str:
        return format_document(bytes(row.body))


def replace_nul_in_query(request: HttpRequest) -> None:
    """Replace NUL, which PostgreSQL rejects in a parameter, with a character that no row has."""
    query = request.GET.copy()
    for name, values in request.GET.lists():
        query.setlist(name, [value.replace("\0", _ASCII_SUBSTITUTE) for value in values])
    request.GET = query  # type: ignore[assignment]


def count_up_to_limit(rows: QuerySet[Any]) -> int:
    """Count `rows`, stopping at `COUNT_LIMIT`."""
    return rows.order_by().values("pk")[:COUNT_LIMIT].count()


def format_capped_count(count: int, limit: int = COUNT_LIMIT) -> str:
    """Format a count that stopped at `limit`."""
    return f"{count:,} or more" if count >= limit else f"{count:,}"


def format_document(document: bytes) -> str:
    """Return `document` as an escaped `<pre>` element, indented if it is JSON."""
    if len(document) > _MAX_DOCUMENT_BYTES:
        return f"{len(document):,} bytes: too large to show."
    with suppress(msgspec.DecodeError, RecursionError):
        document = msgspec.json.format(document)
    text = document.decode(errors="replace")
    return format_html('<pre class="streaming-document">{}</pre>', text)
