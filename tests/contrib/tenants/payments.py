"""Each tenant's row 1, distinguished by its amount."""

from django_tenants.utils import schema_context

from tests.apps.bank.models import Transfer
from tests.writes import create_operations, get_operation_amounts, prepare_approval

AMOUNTS = {"a": 10, "b": 20}
EXPECTED_PAYMENTS = [("a", "10", [10]), ("b", "20", [20])]


def prepare_payment(name, way="create"):
    with schema_context(name):
        return prepare_approval(way, Transfer, pk=1, amount=AMOUNTS[name])


def create_payment(name, payment=None):
    payment = payment or prepare_payment(name)
    with schema_context(name):
        payment.write()
        create_operations(payment.row, AMOUNTS[name])


def summarize_payments(events):
    """Takes events or Kafka records."""
    return sorted(
        (item.headers["ce-tenantid"], item.data["amount"], get_operation_amounts(item))
        for item in events
    )
