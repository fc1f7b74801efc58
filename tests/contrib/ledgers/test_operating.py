"""The commands, in a project with three transaction models and three kinds of id."""

import json
from decimal import Decimal

import pytest
from hordak.models import Account, AccountType
from moneyed import Money

from tests.contrib.ledgers.checkout.models import Payment
from tests.integration.audit.support import disable_streaming, list_findings, read_repair_records
from tests.support import run_command


@pytest.fixture
def row_ids(sent):
    """The ids of a transfer, a refunded payment and its refund, which were never published."""
    with disable_streaming():
        source, destination = (
            Account.objects.create(code=code, type=AccountType.asset) for code in "12"
        )
        transfer = source.transfer_to(destination, Money(5, "EUR"))
        payment = Payment.objects.create(
            variant="default", status="confirmed", total=9, captured_amount=9, currency="USD"
        )
        payment.refund(Decimal(9))
    return str(transfer.uuid), str(payment.pk), f"refund-{payment.refunds.get().pk}"


def test_system_checks_report_no_issue(sent):
    assert "no issues" in run_command("check", "--tag", "midaz_streaming", "--database", "default")


def test_status_preview_finds_model_by_id(row_ids):
    previews = [
        json.loads(run_command("streaming_status", "--json", "--transaction", id)) for id in row_ids
    ]
    assert [(item["fact"], item["payload"]["id"]) for item in previews] == [
        ("transaction.posted", row_ids[0]),
        ("transaction.posted", row_ids[1]),
        ("transaction.reverted", row_ids[2]),
    ]


def test_backfill_publishes_rows_of_each_model(sent, row_ids):
    run_command(
        "streaming_backfill", "--before", "2100-01-01", "--resource", "transaction", "--send"
    )
    transfer, payment, refund = zip(["posted", "posted", "reverted"], row_ids, strict=True)
    assert sorted(sent.summaries) == sorted([transfer, payment, refund])
    assert sent.summaries.index(payment) < sent.summaries.index(refund)


def test_audit_after_backfill_finds_no_difference(row_ids, stream, configure):
    configure(**stream.settings)
    run_command("streaming_backfill", "--send")
    payment = Payment.objects.create(
        variant="default", status="confirmed", total=9, captured_amount=9, currency="USD"
    )
    payment.refund(Decimal(4))
    assert list_findings() == {}
    assert {item.summary[1] for item in read_repair_records(stream)} == set(row_ids)
