"""django-payments refunds on the payment's own row, and calls a release a refund too."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from decimal import Decimal

import pytest
from django.db import transaction
from django.db.models import F, Q
from payments import PaymentError, PaymentStatus, get_payment_model
from payments.dummy import DummyProvider
from payments.paypal import PaypalProvider

from tests.integration.audit.support import list_findings
from tests.support import run_concurrently
from tests.writes import in_and_out_of_atomic

Payment = get_payment_model()


def create_payment():
    return Payment.objects.create(
        variant="default", total=Decimal(100), currency="USD", billing_email="ana@example.com"
    )


def charge_payment(payment):
    payment.change_status(PaymentStatus.PREAUTH)
    payment.capture(payment.total)
    payment.save()


@pytest.fixture
def payment(sent):
    payment = create_payment()
    sent.clear()
    return payment


@pytest.fixture
def charged(sent, payment):
    charge_payment(payment)
    sent.clear()
    return payment


def filter_events(resource, sent):
    return [event for event in sent.events if event.key.startswith(f"{resource}.")]


def list_event_names(sent):
    """The two columns of the page's table."""
    return tuple(
        [event.key.split(".")[1] for event in filter_events(resource, sent)]
        for resource in ("transaction", "payment")
    )


def test_new_payment_publishes_only_mapped_keys(sent):
    payment = create_payment()
    [event] = sent.events
    assert (event.key, event.subject) == ("payment.created", str(payment.pk))
    assert event.data == {"id": event.subject, "status": "waiting", "total": "100", "captured": "0"}


@pytest.mark.parametrize(
    ("status", "expected_names"),
    [("preauth", []), ("error", []), ("confirmed", ["committed"]), ("rejected", ["canceled"])],
)
def test_status_change_publishes_matching_events(sent, payment, status, expected_names):
    payment.change_status(status)
    assert list_event_names(sent) == (expected_names, ["updated"])


def test_cancel_after_form_publishes_canceled(sent, payment):
    payment.get_form()
    payment.cancel()
    assert list_event_names(sent) == (["canceled"], ["updated", "updated"])


@in_and_out_of_atomic
def test_capture_publishes_committed_once(sent, payment, block):
    with block():
        charge_payment(payment)
    [event] = filter_events("transaction", sent)
    assert (event.key, event.subject) == ("transaction.committed", str(payment.pk))
    assert (event.transaction.amount, event.transaction.asset_code) == (100, "USD")
    assert filter_events("payment", sent)[-1].data["captured"] == "100"
    assert not any(item in str(event.data) for item in (payment.token, payment.billing_email))


def test_release_publishes_canceled(sent, payment):
    payment.change_status(PaymentStatus.PREAUTH)
    sent.clear()
    payment.release()
    assert payment.status == PaymentStatus.REFUNDED
    assert list_event_names(sent) == (["canceled"], ["updated"])


def test_full_refund_publishes_reverted(sent, charged, caplog):
    charged.refund()
    assert list_event_names(sent) == (["reverted"], ["updated", "refunded"])
    assert filter_events("transaction", sent)[0].data["amount"] == "100"
    assert {(e.data["status"], e.data["captured"]) for e in filter_events("payment", sent)} == {
        ("refunded", "0")
    }
    assert caplog.messages == []


def test_each_partial_refund_publishes_own_reversal(sent, charged):
    charged.refund(Decimal("30.25"))
    assert list_event_names(sent) == (["reverted"], ["updated"])
    assert filter_events("payment", sent)[0].data["captured"] == "69.75"
    charged.refund()
    assert list_event_names(sent) == (["reverted", "reverted"], ["updated", "updated", "refunded"])
    first, second = charged.refunds.order_by("pk")
    assert [
        (event.subject, *map(event.data.get, ("parentTransactionId", "amount", "assetCode")))
        for event in filter_events("transaction", sent)
    ] == [
        (f"refund-{first.pk}", str(charged.pk), "30.25", "USD"),
        (f"refund-{second.pk}", str(charged.pk), "69.75", "USD"),
    ]


def test_charge_and_refund_in_one_commit_keep_order(sent, payment):
    with transaction.atomic():
        charge_payment(payment)
        payment.refund()
    assert list_event_names(sent) == (["committed", "reverted"], ["updated", "refunded"])


def test_refund_is_sent_after_retried_payment(sent, payment):
    attempts = []

    def fail_first_commit(event):
        attempts.append(event.key)
        first = event.key == "transaction.committed" and attempts.count(event.key) == 1
        return first and ConnectionError("The broker is unavailable.")

    sent.fail(fail_first_commit)
    charge_payment(payment)
    payment.refund(Decimal(1))
    assert list_event_names(sent)[0] == ["committed", "reverted"]
    assert attempts.count("transaction.committed") == 2


def test_refund_rejected_by_provider_publishes_nothing(sent, charged, monkeypatch):
    def reject(*_):
        raise PaymentError("Refused")

    monkeypatch.setattr(DummyProvider, "refund", reject)
    with pytest.raises(PaymentError):
        charged.refund()
    assert not charged.refunds.exists()
    assert sent.events == []


def test_concurrent_confirmations_publish_committed_once(sent, payment):
    copies = [Payment.objects.get() for _ in range(4)]
    run_concurrently(
        *(lambda item=item: item.change_status(PaymentStatus.CONFIRMED) for item in copies)
    )
    assert list_event_names(sent) == (["committed"], ["updated"])


def list_amounts(sent):
    return [
        (event.key.split(".")[1], event.data["amount"])
        for event in filter_events("transaction", sent)
    ]


def store_with_change_status(payment, status):
    payment.change_status(status)


def store_with_save(payment, status):
    payment.status = status
    payment.save()


def store_with_update(payment, status):
    Payment.objects.filter(pk=payment.pk).update(status=status)


def store_with_bulk_update(payment, status):
    payment.status = status
    Payment.objects.bulk_update([payment], ["status"])


with_each_write_method = pytest.mark.parametrize(
    "store", [store_with_change_status, store_with_save, store_with_update, store_with_bulk_update]
)


@pytest.fixture
def preauthorized(payment):
    payment.change_status(PaymentStatus.PREAUTH)
    return payment


@pytest.fixture
def paypal(preauthorized, monkeypatch):
    """Stub PayPal's responses. The real provider stores each with a full save()."""
    respond = {"state": "completed"}

    def post(self, payment, url, data=None):
        response = respond | (data or {})
        self.set_response_data(payment, response)
        return response

    monkeypatch.setattr(PaypalProvider, "post", post)
    monkeypatch.setattr("payments.models.provider_factory", lambda *_: PaypalProvider("id", "key"))
    links = {name: {"href": name} for name in ("capture", "void", "refund")}
    preauthorized.extra_data = json.dumps({"links": links})
    preauthorized.save()
    return respond


@in_and_out_of_atomic
@pytest.mark.parametrize(("amount", "expected_amount"), [(Decimal(60), "60"), (None, "100")])
def test_capture_publishes_captured_amount(sent, preauthorized, block, amount, expected_amount):
    with block():
        preauthorized.capture(amount)
    assert list_amounts(sent) == [("committed", expected_amount)]
    assert filter_events("payment", sent)[-1].data["captured"] == expected_amount


def test_capture_reduced_by_provider_publishes_reduced_amount(sent, preauthorized, monkeypatch):
    monkeypatch.setattr(DummyProvider, "capture", lambda *_: Decimal(55))
    preauthorized.capture(Decimal(60))
    assert list_amounts(sent) == [("committed", "55")]


def test_rejected_capture_stores_no_amount(sent, preauthorized, monkeypatch):
    def reject(self, payment, amount):
        payment.save()  # As CyberSource does.
        raise PaymentError("Refused")

    monkeypatch.setattr(DummyProvider, "capture", reject)
    with pytest.raises(PaymentError):
        preauthorized.capture(Decimal(60))
    assert Payment.objects.get().captured_amount == 0
    preauthorized.change_status(PaymentStatus.CONFIRMED)
    assert list_amounts(sent) == [("committed", "100")]


@with_each_write_method
def test_pending_capture_publishes_its_amount_on_confirmation(sent, preauthorized, paypal, store):
    paypal["state"] = "pending"
    preauthorized.capture(Decimal(60))
    assert list_amounts(sent) == []
    store(Payment.objects.get(), PaymentStatus.CONFIRMED)
    assert list_amounts(sent) == [("committed", "60")]


@with_each_write_method
@in_and_out_of_atomic
def test_storing_refunded_status_publishes_reverted(sent, charged, store, block):
    with block():
        store(charged, PaymentStatus.REFUNDED)
    assert list_amounts(sent) == [("reverted", "100")]
    assert list_event_names(sent)[1] == ["updated", "refunded"]
    assert filter_events("transaction", sent)[0].data["parentTransactionId"] == str(charged.pk)


@with_each_write_method
def test_refund_webhook_reverts_remaining_amount(sent, preauthorized, store):
    stale = Payment.objects.get()
    preauthorized.capture(Decimal(60))
    preauthorized.refund(Decimal(25))
    store(stale, PaymentStatus.REFUNDED)
    assert list_amounts(sent) == [("committed", "60"), ("reverted", "25"), ("reverted", "35")]


@with_each_write_method
def test_release_webhook_publishes_canceled(sent, preauthorized, store):
    preauthorized.captured_amount = (
        preauthorized.total
    )  # The dummy provider sets it on a pre-authorization.
    preauthorized.save()
    store(preauthorized, PaymentStatus.REFUNDED)
    assert list_amounts(sent) == [("canceled", "100")]


@with_each_write_method
@pytest.mark.parametrize("refund", [Payment.refund, lambda item: item.change_status("refunded")])
def test_confirmation_without_captured_amount_publishes_total(sent, payment, store, refund):
    store(payment, PaymentStatus.CONFIRMED)
    refund(Payment.objects.get())
    assert list_amounts(sent) == [("committed", "100"), ("reverted", "100")]


@pytest.mark.parametrize(
    ("outcome", "expected_names"), [("refunded", ["reverted"]), ("confirmed", [])]
)
def test_dispute_publishes_no_second_committed(sent, charged, outcome, expected_names):
    charged.change_status(PaymentStatus.WAITING)  # Mercado Pago's "in_mediation".
    charged.change_status(outcome)
    assert list_event_names(sent)[0] == expected_names


def test_rejection_after_confirmation_publishes_canceled(sent, charged):
    charged.change_status(PaymentStatus.REJECTED)
    assert list_amounts(sent) == [("canceled", "100")]


def test_unsaved_refunded_status_publishes_nothing(sent, charged):
    charged.status = PaymentStatus.REFUNDED
    charged.save(update_fields=["message"])
    assert sent.events == []


def test_partial_paypal_refund_reverts_only_its_amount(sent, preauthorized, paypal):
    preauthorized.capture(Decimal(60))
    preauthorized.refund(Decimal(25))
    assert preauthorized.status == PaymentStatus.REFUNDED
    Payment.objects.get().change_status(PaymentStatus.REFUNDED)
    assert list_amounts(sent) == [("committed", "60"), ("reverted", "25")]


def test_partial_refund_from_webhook_reduces_remaining_amount(sent, charged):
    charged.refunds.create(amount=30)
    charged.refund()
    assert list_amounts(sent) == [("reverted", "30"), ("reverted", "70")]


def test_confirmation_after_refund_keeps_refund(sent, charged):
    charged.refund()
    charged.captured_amount = charged.total  # As Stripe's repeated webhook does.
    store_with_save(charged, PaymentStatus.CONFIRMED)
    with pytest.raises(ValueError, match="Nothing is left"):
        charged.refund()
    charged.change_status(PaymentStatus.REFUNDED)
    assert list_amounts(sent) == [("reverted", "100")]


@with_each_write_method
def test_concurrent_refund_webhooks_publish_reverted_once(sent, charged, store):
    copies = [Payment.objects.get() for _ in range(4)]
    run_concurrently(*(lambda item=item: store(item, PaymentStatus.REFUNDED) for item in copies))
    assert list_amounts(sent) == [("reverted", "100")]


@pytest.mark.parametrize(
    ("call", "status", "last"),
    [("capture", "confirmed", ("committed", "60")), ("refund", "refunded", ("reverted", "60"))],
)
def test_webhook_before_provider_response_publishes_one_event(
    sent, preauthorized, monkeypatch, call, status, last
):
    if call == "refund":
        preauthorized.capture(Decimal(60))
        sent.clear()
    webhooks = []

    def respond(self, payment, amount):
        webhooks.append(
            pool.submit(run_concurrently, lambda: Payment.objects.get().change_status(status))
        )
        wait(webhooks, timeout=0.5)
        return amount

    monkeypatch.setattr(DummyProvider, call, respond)
    with ThreadPoolExecutor(1) as pool:
        getattr(preauthorized, call)(Decimal(60))
        webhooks[0].result()
    assert list_amounts(sent) == [last]


def test_audit_after_refunds_finds_no_difference(kafka_stream):
    for finish in (Payment.save, Payment.refund, lambda item: item.change_status("refunded")):
        payment = create_payment()
        payment.change_status(PaymentStatus.PREAUTH)
        payment.capture(Decimal(60))
        payment.refund(Decimal(25))
        finish(payment)
    assert list_findings() == {}
    assert [item.summary[0] for item in kafka_stream.read()].count("reverted") == 5


def test_bulk_created_payment_with_charged_amount_can_be_refunded(kafka_stream):
    whole, part = Payment.objects.bulk_create(
        Payment(variant="default", status="confirmed", total=100, currency="USD") for _ in range(2)
    )
    part.refunds.create(amount=30)
    Payment.objects.filter(Q(status="confirmed") | Q(refunds__isnull=False)).update(
        charged=F("total")
    )
    whole.change_status(PaymentStatus.REFUNDED)
    part.change_status(PaymentStatus.REFUNDED)
    assert [item.amount for item in whole.refunds.all()] == [100]
    assert [item.amount for item in part.refunds.order_by("pk")] == [30, 70]
    assert list_findings() == {}
