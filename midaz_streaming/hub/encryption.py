"""Encryption at rest under `STREAMING_HUB_ENCRYPTION_KEYS`, and the model fields that use it.

A column holds `fernet:` and a Fernet token. An empty value is stored as it is. A value without
the prefix is plain text that has not been migrated yet.
"""

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.core import checks
from django.core.exceptions import FieldError, ImproperlyConfigured, ValidationError
from django.db import models
from django.db.models.query_utils import DeferredAttribute

from midaz_streaming.conf import conf
from midaz_streaming.exceptions import StreamingError

if TYPE_CHECKING:
    TextField = models.TextField[Any, Any]
else:
    TextField = models.TextField

_PREFIX = "fernet:"
_KEY_HINT = (
    'Generate a key with: python -c "from cryptography.fernet import Fernet; '
    'print(Fernet.generate_key().decode())"'
)


class DecryptionError(StreamingError):
    """No key in `STREAMING_HUB_ENCRYPTION_KEYS` decrypts a stored value."""


class Ciphertext(str):
    """An encrypted value, which a field stores unchanged."""

    __slots__ = ()


def get_cipher() -> MultiFernet:
    """Return the cipher of the configured keys, or raise `ImproperlyConfigured`."""
    return _build_cipher(*conf.hub_encryption_keys)


@lru_cache(maxsize=4)
def _build_cipher(*keys: str) -> MultiFernet:
    if not keys:
        raise ImproperlyConfigured(
            f"The hub needs STREAMING_HUB_ENCRYPTION_KEYS to encrypt its secrets. {_KEY_HINT}"
        )
    fernets = []
    for number, key in enumerate(keys, start=1):
        try:
            fernets.append(Fernet(key))
        except ValueError:
            raise ImproperlyConfigured(
                f"Key {number} of STREAMING_HUB_ENCRYPTION_KEYS is not a Fernet key. {_KEY_HINT}"
            ) from None
    return MultiFernet(fernets)


def check_keys(**_: Any) -> list[checks.CheckMessage]:
    """Report missing or malformed keys as a system check error."""
    try:
        get_cipher()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="midaz_streaming_hub.E001")]
    return []


def encrypt_text(text: str, cipher: MultiFernet) -> Ciphertext:
    """Encrypt `text` under the newest key of `cipher`."""
    if not text:
        return Ciphertext()
    return Ciphertext(_PREFIX + cipher.encrypt(text.encode()).decode())


# The attempts of one subscription repeat its endpoint, and usually its response.
encrypt_repeated_text = lru_cache(maxsize=16_384)(encrypt_text)


@lru_cache(maxsize=65_536)  # A hub reads each busy subscription many times a second.
def decrypt_text(stored_text: str, cipher: MultiFernet) -> str:
    """Return the plain text of a column's value, or a `Ciphertext` if no key decrypts it."""
    if not _has_prefix(stored_text):
        return stored_text
    try:
        return cipher.decrypt(stored_text.removeprefix(_PREFIX).encode()).decode()
    except InvalidToken:
        return Ciphertext(stored_text)


def _has_prefix(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_PREFIX)


class _DecryptedAttribute(DeferredAttribute):
    """Raises on access instead of on load, so that a wrong key leaves the other fields usable."""

    def __get__(self, instance: models.Model | None, cls: Any = None) -> Any:
        value = super().__get__(instance, cls)
        if isinstance(value, Ciphertext):
            raise DecryptionError(
                f"No key in STREAMING_HUB_ENCRYPTION_KEYS decrypts {self.field}. Add the key "
                "that encrypted it."
            )
        return value

    def __set__(self, instance: models.Model, value: Any) -> None:
        vars(instance)[self.field.attname] = value


class EncryptedTextField(TextField):
    """Text that is encrypted in the database and in `dumpdata`'s output."""

    descriptor_class = _DecryptedAttribute

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        if not value:
            return value
        text = decrypt_text(value, get_cipher())
        return text if isinstance(text, Ciphertext) else self.parse_text(text)

    def get_prep_value(self, value: Any) -> str | None:
        if value is None:
            return None
        if not isinstance(value, Ciphertext):
            value = encrypt_text(self.format_value(value), get_cipher())
        return str(value)

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        return vars(model_instance)[self.attname]

    def value_to_string(self, obj: models.Model) -> Any:
        return self.get_prep_value(self.pre_save(obj, add=False))

    def to_python(self, value: Any) -> Any:
        # `loaddata` passes the output of `value_to_string()`.
        return self.from_db_value(value) if _has_prefix(value) else value

    def clean(self, value: Any, model_instance: models.Model | None) -> Any:
        # Otherwise, a user could have a token from a database dump decrypted.
        if _has_prefix(value):
            raise ValidationError(f"The value must not start with {_PREFIX!r}.")
        return super().clean(value, model_instance)

    def get_lookup(self, lookup_name: str) -> Any:
        if lookup_name != "isnull":
            raise FieldError(f"{self} is encrypted, so the database cannot filter by it.")
        return super().get_lookup(lookup_name)

    def parse_text(self, text: str) -> Any:
        """Convert decrypted text to the attribute's value."""
        return text

    def format_value(self, value: Any) -> str:
        """Convert the attribute's value to the text to encrypt."""
        return str(value)


class EncryptedJSONField(EncryptedTextField):
    """A JSON value that is encrypted as a whole."""

    def parse_text(self, text: str) -> Any:
        return json.loads(text)

    def format_value(self, value: Any) -> str:
        return json.dumps(value)


def list_encrypted_fields(model: type[models.Model]) -> list[str]:
    """Return the names of `model`'s encrypted fields."""
    return [field.name for field in model._meta.fields if isinstance(field, EncryptedTextField)]
