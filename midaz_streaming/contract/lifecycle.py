"""The transaction lifecycle: which change of status is which event."""

APPROVED = "APPROVED"
CANCELED = "CANCELED"
PENDING = "PENDING"
STATUSES = (APPROVED, CANCELED, PENDING, "NOTED", "CREATED")

POSTED = "transaction.posted"
REVERTED = "transaction.reverted"
COMMITTED = "transaction.committed"
CANCELLATION = "transaction.canceled"
STATUS_AFTER = {POSTED: APPROVED, REVERTED: APPROVED, COMMITTED: APPROVED, CANCELLATION: CANCELED}


def normalize_status(name: object) -> str:
    """Return Midaz's form of a status name: upper case, and CANCELED with one L."""
    code = str(name).strip().upper()
    return CANCELED if code == "CANCELLED" else code


def classify_status_change(before: str | None, after: str, *, has_parent: bool) -> str | None:
    """Return the event key of a status change, if it has one. `before` is None for a new row."""
    if before is None:
        if after != APPROVED:
            return None
        return REVERTED if has_parent else POSTED
    if before == after:
        return None
    return {APPROVED: COMMITTED, CANCELED: CANCELLATION}.get(after)
