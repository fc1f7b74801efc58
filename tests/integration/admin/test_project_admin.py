"""The test project's own admin changes balances only through the ledger's services."""

from uuid import uuid4

import pytest
from django.contrib.auth.models import User
from django.db.models.signals import pre_save
from django.test import Client
from playwright.sync_api import expect

from testproject.ledger import services
from testproject.ledger.models import Account, Balance, Transaction
from tests.browser import open_admin_browser
from tests.support import run_concurrently

URL = "/admin/ledger/transaction/"
NO_OPERATIONS = {"operations-TOTAL_FORMS": 0, "operations-INITIAL_FORMS": 0}
TRANSFER = {"sender": "@a", "recipient": "@b", "amount": 1, "asset_code": "BRL"}


@pytest.fixture
def superuser_client(database, client):
    client.force_login(User.objects.create_superuser("root"))
    return client


def get_balances():
    return {row.alias: (row.available, row.on_hold) for row in Balance.objects.all()}


def test_change_form_ignores_posted_status_and_amount(superuser_client):
    entry = services.hold("@a", "@b", 5)
    form = NO_OPERATIONS | {"status": "APPROVED", "amount": 9, "description": "new"}
    assert superuser_client.post(f"{URL}{entry.pk}/change/", form).status_code == 302
    entry.refresh_from_db()
    assert (entry.status, entry.amount, entry.description) == ("PENDING", 5, "new")
    superuser_client.post(
        f"/admin/ledger/balance/{Balance.objects.get().pk}/change/",
        {"available": 100, "initial-allow_sending": "True"},
    )
    assert get_balances() == {"@a": (-5, 5)} and not Balance.objects.get().allow_sending
    response = superuser_client.post(f"{URL}add/", TRANSFER | {"new_id": uuid4()}, follow=True)
    assert "@a may not send" in response.text
    assert Transaction.objects.get() == entry


def test_save_during_concurrent_commit_keeps_status(superuser_client):
    entry = services.hold("@a", "@b", 5)

    def commit_concurrently(**_):
        pre_save.disconnect(commit_concurrently, Transaction)
        run_concurrently(lambda: services.commit(entry.pk))

    pre_save.connect(commit_concurrently, Transaction)
    superuser_client.post(f"{URL}{entry.pk}/change/", NO_OPERATIONS | {"description": "new"})
    assert Transaction.objects.values_list("status", "description").get() == ("APPROVED", "new")


def test_add_form_posted_twice_concurrently_creates_one_transaction(superuser_client):
    form = TRANSFER | {"new_id": uuid4()}

    def post_form():
        client = Client()
        client.cookies.update(superuser_client.cookies)
        return client.post(f"{URL}add/", form).status_code

    assert run_concurrently(post_form, post_form) == [302, 302]
    assert get_balances() == {"@a": (-1, 0), "@b": (1, 0)}


@pytest.mark.parametrize("text", ["[1]", '{"a": NaN}', r'{"a": "\u0000"}', r'{"a": "\ud800"}'])
def test_change_form_rejects_unstorable_metadata(superuser_client, text):
    url = f"{URL}{services.hold('@a', '@b', 5).pk}/change/"
    response = superuser_client.post(url, NO_OPERATIONS | {"metadata": text})
    assert "Enter a JSON object" in response.text


def fill_transfer(page, sender):
    for name, value in (("sender", sender), ("recipient", "@shop"), ("amount", "5")):
        page.fill(f"#id_{name}", value)


@pytest.mark.slow
def test_browser_double_click_stale_form_and_blocked_account_move_no_money(
    database, bare_processes
):
    with open_admin_browser("ledger", bare_processes, DATABASE_URL=database) as browser:
        page = browser.page
        permissions = ("add_transaction", "change_transaction", "change_account")
        browser.log_in_staff("transaction/add/", *permissions)
        fill_transfer(page, "@ana")
        page.check("#id_hold")
        browser.click_button_twice("Save and continue editing")
        browser.assert_text(".messagelist", "already saved")
        browser.assert_text(".field-status", "Pending")
        entry = Transaction.objects.get()
        browser.assert_text(".form-row.field-id", str(entry.pk))
        expect(page.locator("[name=status], [name=amount]")).to_have_count(0)
        assert get_balances() == {"@ana": (-5, 5)}
        browser.save_screenshot("transaction")

        services.commit(entry.pk)  # The open form is stale now.
        page.fill("#id_metadata", "")
        browser.click_button("Save")
        browser.assert_text("#result_list .field-status", "Approved")
        assert Transaction.objects.get().metadata == {}
        browser.run_list_action("cancel")
        browser.assert_text(".messagelist", "Skipped 1. The transaction is APPROVED, not PENDING.")
        assert get_balances() == {"@ana": (-5, 0), "@shop": (5, 0)}
        for term, row_count in (("@nobody", 0), ("@ana", 1), (str(entry.pk).upper(), 1)):
            browser.search_list(term)
            expect(page.locator("#result_list tbody tr")).to_have_count(row_count)
        browser.click_link(str(entry.pk))
        page.select_option(".actions select", "revert")
        page.click(".actions button")
        browser.assert_text(".messagelist", "Reverted 1.")
        assert get_balances() == {"@ana": (0, 0), "@shop": (0, 0)}

        account = Account.objects.create(name="Ana", alias="@ana")
        browser.open_page(f"account/{account.pk}/change/")
        Account.objects.update(blocked=True)
        page.fill("#id_name", "Ana Lima")
        browser.click_button("Save")
        browser.assert_text(".messagelist", "changed successfully")
        assert Account.objects.values_list("name", "blocked").get() == ("Ana Lima", True)
        browser.open_page("transaction/add/")
        fill_transfer(page, "@ana")
        browser.click_button("Save")
        browser.assert_text(".messagelist", "Nothing was added. @ana is blocked.")
        assert get_balances() == {"@ana": (0, 0), "@shop": (0, 0)}
