"""django-enumfields reads a column as a member of an `Enum`, which prints as its Python name."""

import pytest

from tests.contrib.together.books.models import Enumerated, Stage


@pytest.mark.parametrize("void", [Stage.VOID, "void"])
def test_enum_field_publishes_stored_value(sent, configure, void):
    configure(
        STREAMING_TRANSACTION_MODEL=Enumerated._meta.label,
        STREAMING_TRANSACTION_FIELDS=dict.fromkeys(["parentTransactionId", "amount", "operations"]),
        STREAMING_STATUS_VALUES={void: "CANCELED"},
    )
    row = Enumerated.objects.create()
    row.status = Stage.PAID
    row.save()
    Enumerated.objects.update(status=Stage.VOID)
    assert sent.names == ["committed", "canceled"]
    assert [event.data["assetCode"] for event in sent.events] == ["BRL"] * 2
