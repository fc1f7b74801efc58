"""The hub's tables. Integer times are milliseconds since 1970."""

import secrets
from collections.abc import Callable
from datetime import datetime, timedelta
from hashlib import sha256
from time import time
from typing import Any, ClassVar

from django.core.exceptions import ValidationError
from django.core.validators import MaxLengthValidator
from django.db import models, router
from django.db.models import Q
from django.utils import timezone

from midaz_streaming.conf import parsers
from midaz_streaming.hub import sinks
from midaz_streaming.hub.encryption import (
    Ciphertext,
    DecryptionError,
    EncryptedJSONField,
    EncryptedTextField,
)
from midaz_streaming.hub.sinks.signing import generate_secret
from midaz_streaming.models.base import PartialIndex, QueuedModel, UncachedManager, UncachedModel
lazy from midaz_streaming.contract import catalog, headers
lazy from midaz_streaming.hub import catch_up, repository

ROTATION_OVERLAP = timedelta(hours=24)
# Each secret adds a signature, and receivers limit the size of a header.
MAX_OLD_SECRETS = 50
MAX_ENDPOINT_LENGTH = 2048
MAX_PEM_LENGTH = 16_384
# The `due` of a delivery that waits for an earlier one with the same ordering key.
BLOCKED = 2**62


class Subscription(UncachedModel):
    """Selects the events of one tenant that go to one endpoint."""

    class DisabledReason(models.TextChoices):
        GONE = "gone", "its endpoint answered 410 Gone"
        FAILING = "failing", "it failed for 120 hours"

    id = models.BigAutoField(primary_key=True)
    tenant_id = models.CharField(max_length=256, db_index=True)
    name = models.CharField(
        max_length=100, blank=True, default="", db_default="", help_text="Shown in lists."
    )
    event_types = models.JSONField(
        default=list, help_text="Keys or patterns, such as transaction.*"
    )
    source = models.CharField(max_length=223, blank=True, help_text="One producer; blank for all.")
    sink = models.CharField(max_length=16, choices=sinks.list_choices, default="webhook")
    endpoint = EncryptedTextField(
        blank=True,
        validators=[MaxLengthValidator(MAX_ENDPOINT_LENGTH)],
        help_text="A webhook's URL, or the name or ARN of a bus or a queue.",
    )
    headers = EncryptedJSONField(null=True, blank=True)
    client_certificate = EncryptedTextField(blank=True, default="", db_default="")
    client_key = EncryptedTextField(blank=True, default="", db_default="")
    ca_certificate = models.TextField("CA certificate", blank=True, default="", db_default="")
    role_arn = EncryptedTextField("role ARN", blank=True, default="", db_default="")
    secret = EncryptedTextField(default=generate_secret, editable=False)
    previous_secret = EncryptedTextField(blank=True, editable=False)
    rotated_at = models.DateTimeField(null=True, editable=False)
    # The secrets before the previous one, each with the Unix time at which it expires.
    earlier_secrets = EncryptedJSONField(null=True, editable=False)
    enabled = models.BooleanField(default=True, editable=False)
    # Blank unless a hub disabled the subscription.
    disabled_reason = models.CharField(
        max_length=16, choices=DisabledReason, default="", db_default="", editable=False
    )
    failing_since = models.DateTimeField(null=True, editable=False)
    paused_until = models.BigIntegerField(default=0, editable=False)
    # Deliveries that finished at or after this time still need `Sink.verify_endpoint()`.
    unverified_since = models.BigIntegerField(null=True, editable=False)

    class Meta:
        """Does not inherit the parent's options, which would need a migration."""

    def __str__(self) -> str:
        return f"{self.tenant_id} to {self.destination} ({self.label})"

    @property
    def label(self) -> str:
        """The id and the name, which distinguish subscriptions that share a host."""
        return f"#{self.pk} {self.name}".rstrip()

    @property
    def destination(self) -> str:
        """The endpoint without the parts that can hold a token."""
        try:
            return self.get_sink().redact_endpoint(self.endpoint)
        except DecryptionError:
            return "an encrypted endpoint"

    @property
    def is_decrypted(self) -> bool:
        """Whether the configured keys decrypted every field."""
        return Ciphertext not in map(type, vars(self).values())

    def get_sink(self) -> sinks.Sink:
        """Return the sink that sends to this subscription's endpoint."""
        return sinks.get_sink_class(self.sink)(self)

    def clean(self) -> None:
        """Normalize the fields, and raise `ValidationError` for those that are invalid."""
        self.tenant_id = self.tenant_id.strip()
        self.endpoint = self.endpoint.strip()
        self.event_types = normalize_patterns(self.event_types)
        validators: dict[str, Callable[[Any], object]] = {
            "tenant_id": lambda tenant_id: headers.validate_header(headers.TENANT, tenant_id),
            "event_types": lambda patterns: list(map(catalog.normalize_pattern, patterns)),
            "source": parsers.parse_source,
        }
        errors: dict[str, Any] = {}
        for name, validate in validators.items():
            try:
                if value := getattr(self, name):
                    validate(value)
            except ValueError as error:
                errors[name] = [str(error)]
        try:
            sink = self.get_sink()
            sink.reject_unused_fields()
            sink.validate_subscription()
        except ValidationError as error:
            error.update_error_dict(errors)
        if errors:
            raise ValidationError(errors)

    def list_signing_secrets(self) -> list[str]:
        """Return the current secret, and then the old ones that have not expired."""
        return [self.secret, *self.get_old_secrets()]

    def get_old_secrets(self) -> dict[str, float]:
        """Map each replaced secret that still signs, newest first, to its Unix expiry time."""
        if not (self.previous_secret and self.rotated_at):
            return {}
        expiry_times = {self.previous_secret: (self.rotated_at + ROTATION_OVERLAP).timestamp()}
        expiry_times.update(self.earlier_secrets or ())
        return {secret: expiry for secret, expiry in expiry_times.items() if expiry > time()}

    def rotate_secret(self) -> None:
        """Generate a new secret. The one that it replaces also signs for 24 hours."""
        using = self.get_database()
        with repository.lock_subscriptions(using, [self.pk]):
            # Another request may have rotated the secret since this instance was loaded.
            stored = Subscription.objects.using(using).get(pk=self.pk)
            old_secrets = stored.get_old_secrets()
            if len(old_secrets) >= MAX_OLD_SECRETS:
                raise ValidationError(
                    f"{MAX_OLD_SECRETS} old secrets still sign. Revoke them, or wait a day."
                )
            self._update_fields(
                secret=generate_secret(),
                previous_secret=stored.secret,
                rotated_at=timezone.now(),
                earlier_secrets=list(old_secrets.items()),
            )

    def revoke_old_secrets(self) -> None:
        """Sign with the current secret only."""
        self._update_fields(previous_secret="", earlier_secrets=[])

    def disable(self) -> None:
        """Stop sending. Deliveries are still stored, and wait for `resume()`."""
        self._update_fields(enabled=False, disabled_reason="")

    def resume(self) -> int:
        """Enable the subscription, end any pause, and return the count of pending deliveries."""
        with repository.lock_subscriptions(self.get_database(), [self.pk]):
            self._update_fields(
                enabled=True, disabled_reason="", failing_since=None, paused_until=0
            )
            return repository.make_deliveries_due(self)

    def replay_since(self, time: datetime) -> catch_up.KafkaHistory:
        """Have a running hub queue this subscription's events that Kafka received since `time`.

        Args:
            time: The earliest Kafka timestamp to include.

        Returns:
            How far back Kafka's records reach.

        Raises:
            CatchUpError: If `time` is in the future, or Kafka is not configured or reachable.
        """
        history = catch_up.read_kafka_history(self.source)
        catch_up.request_catch_up(self, time)
        return history

    def get_catch_up(self) -> CatchUp | None:
        """Return the latest catch-up, if there was one."""
        return getattr(self, "catch_up", None)

    def get_database(self) -> str:
        """Return the alias of the database that stores this subscription."""
        return router.db_for_write(Subscription, instance=self)

    def _update_fields(self, **values: object) -> None:
        vars(self).update(values)
        self.save(update_fields=values)


class Delivery(QueuedModel):
    """One event for one subscription. `last_error` holds the last result, also a success."""

    subscription = models.ForeignKey(
        Subscription, models.DB_CASCADE, related_name="deliveries", db_index=False
    )
    subscription_id: int
    source = models.CharField(max_length=223)
    # As `escape_text()` returns it.
    subject = models.TextField(db_default="")
    # The `webhook-id` header.
    message_id = models.CharField(max_length=36, db_default="")
    delivered = models.BooleanField(db_default=False)
    # When it was delivered or skipped, or 0. Until then, it blocks its ordering key.
    finished_at = models.BigIntegerField(db_default=0)
    # The hub that has leased it, until `due`.
    holder = models.BigIntegerField(null=True)
    # A hash that includes the subscription. Deliveries that share it go in (sort_order, id) order.
    ordering_key = models.BigIntegerField(null=True)
    # 0, unless a catch-up has moved the delivery forward.
    sort_order = models.BigIntegerField(db_default=0)

    class Meta:
        verbose_name_plural = "deliveries"
        default_permissions = ("view",)
        permissions = (
            ("replay_delivery", "Can replay deliveries"),
            ("skip_delivery", "Can skip deliveries"),
        )
        indexes = (
            models.Index(fields=["subscription", "due", "id"], name="midaz_delivery_queue"),
            models.Index(
                fields=["ordering_key", "finished_at", "sort_order", "id"],
                name="midaz_delivery_order",
            ),
            # Partial, or else PostgreSQL reads all rows with `finished_at = 0` through it for each
            # ordering key, whenever its statistics date from an empty queue.
            PartialIndex(
                fields=["finished_at"],
                condition=Q(finished_at__gt=0),
                name="midaz_delivery_finished",
            ),
        )

    @property
    def state(self) -> str:
        """One of "pending", "delivered", "skipped" and "failed" (refused, with no retry)."""
        if self.due is not None:
            return "pending"
        if self.delivered:
            return "delivered"
        return "skipped" if self.finished_at else "failed"

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for an earlier delivery with the same ordering key."""
        return self.due == BLOCKED

    @property
    def seconds_until_due(self) -> float:
        """The rest of a pending delivery's backoff or lease. It is negative once that has ended."""
        return (self.due or 0) / 1000 - time()

    def get_subject(self) -> str:
        """Return the event's subject."""
        return unescape_text(self.subject)


# The condition for each value of `Delivery.state`.
DELIVERY_STATES = frozendict(
    pending=Q(due__isnull=False),
    delivered=Q(due=None, delivered=True),
    skipped=Q(due=None, delivered=False, finished_at__gt=0),
    failed=Q(due=None, delivered=False, finished_at=0),
)
# Subsets of the pending deliveries.
IS_BLOCKED = Q(due=BLOCKED)
IS_RETRYING = Q(due__lt=BLOCKED, delivered=False, attempts__gt=0)


class Attempt(UncachedModel):
    """One request for a delivery, and its result."""

    pk = models.CompositePrimaryKey("delivery", "number")
    delivery = models.ForeignKey(
        Delivery, models.DB_CASCADE, related_name="history", db_index=False
    )
    number = models.IntegerField()
    started_at = models.BigIntegerField()
    duration_ms = models.IntegerField()
    endpoint = EncryptedTextField()
    succeeded = models.BooleanField()
    # The HTTP status code, if there was a response.
    status = models.IntegerField(null=True)
    result = models.TextField()
    # Encrypted, because error pages often quote the URL.
    response = EncryptedTextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Attempt {self.number}: {self.result}"


class CatchUp(UncachedModel):
    """The latest `replay_since()` of a subscription, which sends nothing until it has finished."""

    subscription = models.OneToOneField(
        Subscription, models.DB_CASCADE, primary_key=True, related_name="catch_up"
    )
    since = models.BigIntegerField()
    # When a hub may next lease it. NULL once it has finished.
    due = models.BigIntegerField(null=True, db_index=True)
    holder = models.BigIntegerField(null=True)
    event_count = models.BigIntegerField(default=0)
    last_error = models.TextField(default="")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Catch-up of subscription {self.pk}"

    @property
    def is_finished(self) -> bool:
        """Whether a hub has queued all of its events."""
        return self.due is None


class Feed(UncachedModel):
    """The position counter of a pull subscription."""

    subscription = models.OneToOneField(Subscription, models.DB_CASCADE, primary_key=True)
    last_position = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Feed of subscription {self.pk}"


class FeedEntry(UncachedModel):
    """The position of a delivery in a pull subscription's feed. Positions have no gaps."""

    pk = models.CompositePrimaryKey("feed", "position")
    feed = models.ForeignKey(Feed, models.DB_CASCADE, db_index=False)
    position = models.BigIntegerField()
    delivery = models.ForeignKey(Delivery, models.DB_CASCADE)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Position {self.position}"


class Reversal(UncachedModel):
    """A reversal that the hub has read. It is never pruned: a later event can refer to it."""

    # The hash of the reversal's source, tenant and id, and that of the original transaction.
    id = models.BigIntegerField(primary_key=True)
    root_key = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Reversal {self.id}"


class KnownTenant(UncachedModel):
    """A tenant that the hub has read an event for. The admin uses it to detect misspellings."""

    # `hash_text(tenant_id)`, because a collation may ignore case.
    id = models.CharField(max_length=64, primary_key=True)
    # As `escape_text()` returns it.
    tenant_id = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return unescape_text(self.tenant_id)


class ApiKeyManager(UncachedManager["ApiKey"]):
    def create_token(self, *, tenant_id: str, name: str = "") -> str:
        """Create an API key, and return its bearer token, of which only a hash is stored.

        Args:
            tenant_id: The tenant whose objects the token gives access to.
            name: A label for the admin's list.
        """
        api_key = ApiKey(tenant_id=tenant_id, name=name)
        token = api_key.generate_token()
        api_key.full_clean(validate_unique=False)
        api_key.save(using=self._db)
        return token


class ApiKey(UncachedModel):
    """A tenant's credential for the customers' API. Delete it to revoke it."""

    id = models.BigAutoField(primary_key=True)
    tenant_id = models.CharField(max_length=256)
    name = models.CharField(max_length=100, blank=True)
    token_hash = models.CharField(max_length=64, unique=True, editable=False)
    token_suffix = models.CharField("token ends in", max_length=4, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    objects: ClassVar[ApiKeyManager] = ApiKeyManager()

    class Meta:
        verbose_name = "API key"
        default_permissions = ("add", "delete", "view")

    def __str__(self) -> str:
        return f"{self.tenant_id} (…{self.token_suffix})"

    def clean(self) -> None:
        """Normalize `tenant_id`, and raise `ValidationError` if no event could have it."""
        self.tenant_id = self.tenant_id.strip()
        try:
            headers.validate_header(headers.TENANT, self.tenant_id)
        except ValueError as error:
            raise ValidationError({"tenant_id": str(error)}) from None

    def generate_token(self) -> str:
        """Return a new token, and set the fields that identify it."""
        token = f"hub_{secrets.token_urlsafe(32)}"
        self.token_hash = hash_text(token)
        self.token_suffix = token[-4:]
        return token


class RateLimit(UncachedModel):
    """The API requests of one tenant in the current time window, across all web processes."""

    # `hash_text()` of the limit's name and the tenant.
    id = models.CharField(max_length=64, primary_key=True)
    window_end = models.BigIntegerField(default=0)
    request_count = models.IntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.id


def normalize_patterns(event_types: Any) -> list[str]:
    """Return `event_types`, a list or comma-separated text, as a list in lower case."""
    return [pattern.lower() for pattern in parsers.parse_list(event_types or [])]


def escape_text(text: str) -> str:
    """Return `text` in ASCII, in the encoding in which storage format 2 has its subjects."""
    return text.encode("unicode_escape").decode()


def unescape_text(text: str) -> str:
    """Invert `escape_text()`."""
    return text.encode().decode("unicode_escape")


def hash_text(text: str) -> str:
    """Return the SHA-256 digest of `text` in hexadecimal."""
    return sha256(text.encode()).hexdigest()
