"""The hub's tables are shared, and hold every tenant's secrets and events."""

import pytest

from tests.contrib.tenants.test_operating import log_in_admin
from tests.integration.hub.conftest import create_subscription, queue_deliveries

URL = "/admin/midaz_streaming_hub/"


@pytest.mark.parametrize(("name", "allowed"), [("a", False), ("public", True)])
def test_hub_admin_is_visible_only_in_public_schema(database, name, allowed):
    delivery = queue_deliveries(
        subscription := create_subscription("https://hooks.example.com/", "b")
    )
    client = log_in_admin(name)
    assert (URL in client.get("/admin/").text) == allowed
    for page in ("subscription/", "delivery/"):
        assert ("hooks.example.com" in client.get(URL + page).text) == allowed
    for page in (
        "subscription/add/",
        f"subscription/{subscription.pk}/change/",
        f"delivery/{delivery.pk}/change/",
    ):
        assert (client.get(URL + page).status_code == 200) == allowed
    client.post(f"{URL}subscription/", {"action": "disable", "_selected_action": subscription.pk})
    subscription.refresh_from_db()
    assert subscription.enabled != allowed
