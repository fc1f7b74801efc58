"""django-ledger's journal entries are posted and unposted by a boolean column."""

from decimal import Decimal

import pytest
from django.contrib.auth.models import User
from django_ledger.models import EntityModel

from tests.integration.audit.support import list_findings
from tests.writes import in_and_out_of_atomic


@pytest.fixture
def create_entry(database):
    """Return a function that stores a sale of 12.50 as a journal entry."""
    entity = EntityModel.create_entity(
        "Shop", use_accrual_method=True, admin=User.objects.create_user("owner"), fy_start_month=1
    )
    entity.populate_default_coa(activate_accounts=True)
    ledger = entity.create_ledger("Sales", posted=True)
    accounts = entity.get_default_coa_accounts()

    def create_entry(posted):
        legs = [
            {
                "account": accounts.get(code=code),
                "amount": Decimal("12.50"),
                "tx_type": side,
                "description": "",
            }
            for code, side in (("1010", "debit"), ("4010", "credit"))
        ]
        entry, _ = ledger.commit_txs("2026-01-02", legs, je_posted=posted, je_desc="A sale")
        return entry

    return create_entry


@in_and_out_of_atomic
def test_posted_entry_publishes_committed_with_operations(create_entry, sent, block):
    with block():
        entry = create_entry(posted=True)
    [event] = sent.events
    assert (event.key, event.subject) == ("transaction.committed", str(entry.pk))
    assert (event.data["amount"], event.data["assetCode"]) == ("12.5", "USD")
    assert sorted(
        (operation["accountAlias"], operation["direction"], operation["amount"]["value"])
        for operation in event.data["operations"]
    ) == [("1010", "debit", "12.5"), ("4010", "credit", "12.5")]


def test_unposting_entry_publishes_canceled(create_entry, sent):
    entry = create_entry(posted=True)
    entry.mark_as_unposted(commit=True, raise_exception=True)
    assert sent.names == ["committed", "canceled"]
    assert len(sent.events[1].data["operations"]) == 2


def test_draft_entry_publishes_nothing_and_audit_finds_no_difference(create_entry, kafka_stream):
    entry = create_entry(posted=False)
    entry.mark_as_locked(commit=True)
    posted = create_entry(posted=True)
    assert list_findings() == {}
    assert [record.summary for record in kafka_stream.read()] == [("committed", str(posted.pk))]
