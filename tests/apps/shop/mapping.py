from decimal import Decimal

from django.db.models import F, Value

PAYMENTS = {
    "STREAMING_TRANSACTION_MODEL": "shop.Payment",
    "STREAMING_TRANSACTION_FIELDS": {
        "status": "phase",
        "parentTransactionId": "refund_of",
        "amount": F("cents") * Value(Decimal("0.01")),
        "assetCode": "currency__code",
        "ledgerId": Value("main"),
        "createdAt": "made",
        "operations": "lines",
    },
    "STREAMING_OPERATION_FIELDS": {"type": "kind", "amount": "value"},
    "STREAMING_STATUS_VALUES": {2: "APPROVED", 3: "approved", 9: "CANCELED"},
}


def build_payment_settings(**fields):
    return PAYMENTS | {
        "STREAMING_TRANSACTION_FIELDS": PAYMENTS["STREAMING_TRANSACTION_FIELDS"] | fields
    }
