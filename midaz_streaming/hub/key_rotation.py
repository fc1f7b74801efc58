"""Re-encrypts the hub's stored values under the newest key."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from django.db.models import Case, F, QuerySet, TextField, Value, When
from django.db.models.expressions import ExpressionWrapper
from django.db.models.lookups import Exact

from midaz_streaming.hub import encryption
from midaz_streaming.hub.models import Attempt, Subscription

_BATCH_SIZE = 200


class RotationCounts(NamedTuple):
    """The stored values that were re-encrypted, and those that no key decrypts."""

    rotated: int
    undecryptable: int


def rotate_keys(using: str) -> RotationCounts:
    """Re-encrypt every value in short transactions, so that hubs can keep running."""
    cipher = encryption.get_cipher()
    rotated_count = undecryptable_count = 0

    def reencrypt_text(stored_text: str) -> str:
        nonlocal rotated_count, undecryptable_count
        text = encryption.decrypt_text(stored_text, cipher)
        if isinstance(text, encryption.Ciphertext):
            undecryptable_count += 1
            return stored_text
        rotated_count += 1
        return encryption.encrypt_repeated_text(text, cipher)

    for model, key_name in ((Subscription, "id"), (Attempt, "delivery_id")):
        for rows in _split_rows(model._default_manager.using(using), key_name):
            for field_name in encryption.list_encrypted_fields(model):
                _replace_values(rows, field_name, reencrypt_text)
    return RotationCounts(rotated_count, undecryptable_count)


def _split_rows(rows: QuerySet[Any], key_name: str) -> Iterator[QuerySet[Any]]:
    keys = rows.order_by(key_name).values_list(key_name, flat=True)
    last_key = -1
    while batch := list(keys.filter(**{f"{key_name}__gt": last_key})[:_BATCH_SIZE]):
        last_key = batch[-1]
        yield rows.filter(**{f"{key_name}__gte": batch[0], f"{key_name}__lte": last_key})


def _replace_values(rows: QuerySet[Any], field_name: str, convert: Callable[[str], str]) -> None:
    """Replace each stored value unless it has changed, so that no concurrent write is lost."""
    column = ExpressionWrapper(F(field_name), TextField())
    stored_texts = rows.values_list(column, flat=True)
    replacements = {text: convert(text) for text in stored_texts if text}
    cases = [When(Exact(column, old), Value(new)) for old, new in replacements.items()]
    if cases:
        rows.update(**{field_name: Case(*cases, default=column, output_field=TextField())})
