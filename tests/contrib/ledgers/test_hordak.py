"""django-hordak's transactions have no status, and a trigger checks their legs at COMMIT."""

from datetime import date

import pytest
from django.db import DatabaseError, transaction
from hordak.models import Account, AccountType, Leg, StatementImport, Transaction
from hordak.utilities.currency import Balance, currency_exchange
from moneyed import Money

from tests.writes import in_and_out_of_atomic


def create_account(code, kind=AccountType.asset, currencies=("EUR",), **fields):
    return Account.objects.create(name=code, code=code, type=kind, currencies=currencies, **fields)


@pytest.fixture
def bank(sent):
    return create_account("1", is_bank_account=True)


@pytest.fixture
def sales(sent):
    return create_account("4", AccountType.income)


def summarize_legs(event):
    return [
        (item["accountAlias"], item["type"], item["amount"]["value"], item["assetCode"])
        for item in event.data["operations"]
    ]


def get_total(event):
    return event.data["amount"], event.data["assetCode"]


@in_and_out_of_atomic
def test_transfer_publishes_posted_with_legs(sent, bank, sales, block):
    with block():
        row = sales.transfer_to(bank, Money("12.50", "EUR"), description="A book")
    [event] = sent.events
    assert (event.key, event.subject) == ("transaction.posted", str(row.uuid))
    assert get_total(event) == ("12.5", "EUR")
    assert summarize_legs(event) == [("4", "CREDIT", "12.5", "EUR"), ("1", "DEBIT", "12.5", "EUR")]
    view = event.transaction
    assert (view.status.code, view.description) == ("APPROVED", "A book")
    assert view.created_at == row.timestamp.replace(microsecond=0)
    assert [(o.id, o.transaction_id, o.account_id, o.direction) for o in view.operations] == [
        (str(leg.uuid), str(row.uuid), str(leg.account.uuid), leg.type)
        for leg in row.legs.order_by("pk")
    ]
    assert bank.get_balance() == Balance("12.50", "EUR")


def test_bulk_created_transactions_publish_their_legs(sent, bank, sales):
    tax = create_account("2", AccountType.liability)
    with transaction.atomic():
        rows = Transaction.objects.bulk_create([Transaction(), Transaction()])
        for factor, row in enumerate(rows, 1):
            Leg.objects.bulk_create(
                [
                    Leg(transaction=row, account=bank, debit=Money(12 * factor, "EUR")),
                    Leg(transaction=row, account=sales, credit=Money(10 * factor, "EUR")),
                    Leg(transaction=row, account=tax, credit=Money(2 * factor, "EUR")),
                ]
            )
    assert {
        event.subject: (get_total(event), len(summarize_legs(event))) for event in sent.events
    } == {
        str(rows[0].uuid): (("12", "EUR"), 3),
        str(rows[1].uuid): (("24", "EUR"), 3),
    }


def test_currency_exchange_publishes_total_of_first_currency(sent):
    dollars, euros = create_account("1", currencies=["USD"]), create_account("2")
    trading = create_account("3", AccountType.trading, ["EUR", "USD"])
    currency_exchange(dollars, Money(100, "USD"), euros, Money(90, "EUR"), trading)
    [event] = sent.events
    assert get_total(event) == ("100", "USD")
    assert sorted(summarize_legs(event)) == [
        ("1", "CREDIT", "100", "USD"),
        ("2", "DEBIT", "90", "EUR"),
        ("3", "CREDIT", "90", "EUR"),
        ("3", "DEBIT", "100", "USD"),
    ]


def test_statement_line_publishes_posted_once(sent, bank, sales):
    statement = StatementImport.objects.create(bank_account=bank, source="csv")
    row = statement.lines.create(date=date(2026, 1, 2), amount=7).create_transaction(sales)
    assert sent.summaries == [("posted", str(row.uuid))]
    assert get_total(sent.events[0]) == ("7", "EUR")


def test_unbalanced_legs_publish_nothing(sent, bank):
    with pytest.raises(DatabaseError, match="must be 0"), transaction.atomic():
        Transaction.objects.create().legs.create(account=bank, debit=Money(1, "EUR"))
    assert not Transaction.objects.exists()
    assert sent.events == []


def test_editing_and_deleting_publish_nothing(sent, bank, sales):
    row = sales.transfer_to(bank, Money(1, "EUR"))
    sent.clear()
    row.description = "Edited"
    row.save()
    Transaction.objects.update(description="Edited again")
    row.delete()
    assert sent.events == []
