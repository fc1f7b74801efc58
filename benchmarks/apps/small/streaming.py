from benchmarks.apps.small.models import Invoice, Payment
from midaz_streaming import track

track(Payment, "transaction", fields={"parentTransactionId": None})
track(
    Invoice,
    "invoice",
    fields={"reference": "reference", "lines": "lines", "lines.description": "description"},
)
