"""The pages of API keys."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from midaz_streaming.hub.admin.base import HubAdmin
from midaz_streaming.hub.models import ApiKey


@admin.register(ApiKey)
class ApiKeyAdmin(HubAdmin):
    list_display = ("tenant_id", "name", "token_suffix", "created_at")
    search_fields = ("tenant_id", "name", "token_suffix")
    fields = ("tenant_id", "name")

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_page_actions(self, obj: ApiKey) -> dict[str, str]:
        return {}

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.token = obj.generate_token()
        obj.save()

    def response_add(
        self, request: HttpRequest, obj: Any, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        # A page instead of a message, which would store the token in a cookie or the session.
        context = {"title": f"The token for {obj.tenant_id}", "token": obj.token}
        return self.render_page(request, "admin/midaz_streaming_hub/token.html", context)
