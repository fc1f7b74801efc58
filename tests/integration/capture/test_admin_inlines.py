"""Django's admin saves a row first, and its inlines afterwards."""

import pytest
from django.contrib import admin
from django.contrib.auth.models import User
from django.urls import path

from testproject.ledger.models import Operation, Transaction


class OperationInline(admin.TabularInline):
    model = Operation
    fields = ["type", "account_alias", "amount"]


site = admin.AdminSite(name="plain")
site.register(Transaction, fields=["status", "amount"], inlines=[OperationInline])
urlpatterns = [path("admin/", site.urls)]


@pytest.mark.urls(__name__)
def test_admin_add_with_inlines_publishes_the_operations(sent, client):
    client.force_login(User.objects.create_superuser("admin"))
    form = {
        "status": "APPROVED",
        "amount": "5",
        "operations-TOTAL_FORMS": 1,
        "operations-INITIAL_FORMS": 0,
        "operations-0-type": "DEBIT",
        "operations-0-account_alias": "@a",
        "operations-0-amount": 5,
    }
    assert client.post("/admin/ledger/transaction/add/", form).status_code == 302
    [event] = sent.events
    assert [operation["accountAlias"] for operation in event.data["operations"]] == ["@a"]
