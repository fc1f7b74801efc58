"""Writes to the small models. Each `prepare_` function returns the call to time."""

from decimal import Decimal
from uuid import uuid4

from django.db import connection

from benchmarks.apps.small.models import Invoice, InvoiceLine, Payment, PaymentLine
from benchmarks.workloads.payloads import build_payment_payload
from benchmarks.workloads.publishers import publisher


def prepare_payment():
    payment = Payment(status="APPROVED", amount=Decimal("150.50"))
    lines = [
        PaymentLine(payment=payment, type=line_type, amount=payment.amount, account_alias=alias)
        for line_type, alias in (("DEBIT", "@payer"), ("CREDIT", "@payee"))
    ]

    def save_payment():
        for instance in (payment, *lines):
            instance.save()
        publisher.publish_transaction(payment, lines, build_payment_payload)

    return save_payment


def _insert_invoices(invoice_count):
    """Insert invoices with three lines each by raw SQL, which the app does not see."""
    reference = uuid4().hex
    with connection.cursor() as cursor:
        cursor.execute(
            """WITH invoices AS (
                INSERT INTO small_invoice (reference) SELECT %s FROM generate_series(1, %s)
                RETURNING id
            ) INSERT INTO small_invoiceline (invoice_id, description)
            SELECT id, 'Line' FROM invoices, generate_series(1, 3)""",
            [reference, invoice_count],
        )
    return list(Invoice.objects.filter(reference=reference))


def prepare_invoice_save():
    [invoice] = _insert_invoices(1)
    invoice.reference = uuid4().hex
    return invoice.save


def prepare_line_save():
    [invoice] = _insert_invoices(1)
    line = invoice.lines.first()
    line.description = uuid4().hex
    return line.save


def prepare_line_bulk_create(invoice_count, lines_per_invoice):
    lines = [
        InvoiceLine(invoice=invoice, description=uuid4().hex)
        for invoice in _insert_invoices(invoice_count)
        for _ in range(lines_per_invoice)
    ]
    return lambda: InvoiceLine.objects.bulk_create(lines, batch_size=1000)
