"""The interface between the hub and a sink."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from django.core.exceptions import ValidationError

from midaz_streaming.hub.sinks.signing import compute_message_id

if TYPE_CHECKING:
    from midaz_streaming.hub.models import Subscription
    from midaz_streaming.hub.sinks.connections import Connection

TIMEOUT_SECONDS = 15
# The pause of a subscription whose endpoint is overloaded or keeps failing.
COOLDOWN_SECONDS = 1
MAX_RESPONSE_BYTES = 1024
# The fields of `Subscription` that only some sinks use.
ENDPOINT_FIELDS = (
    "endpoint",
    "headers",
    "client_certificate",
    "client_key",
    "ca_certificate",
    "role_arn",
)


class Message(NamedTuple):
    """The columns of a delivery that a sink needs. `body` is a structured CloudEvent."""

    id: int
    attempts: int
    source: str
    event_id: str
    event_key: str
    body: bytes
    ordering_key: int | None = None

    @property
    def message_id(self) -> str:
        """An id that is the same for every delivery of this event."""
        return compute_message_id(self.source, self.event_id)


class Result(NamedTuple):
    """The outcome of one attempt. A failure is retried unless it is `final`."""

    text: str
    delivered: bool = False
    # The endpoint refuses this event, so a retry cannot succeed.
    final: bool = False
    # Pause the subscription for this many seconds.
    retry_after: float = 0
    # Disable the subscription.
    gone: bool = False
    status: int | None = None
    response: bytes = b""


class SendContext(NamedTuple):
    """The resources of one call of `Sink.send_messages()`."""

    timeout: float
    connection: Connection


class Sink(ABC):
    """Sends messages to the endpoint of `self.subscription`. Instances are short-lived."""

    #: The members of `ENDPOINT_FIELDS` that this sink uses. The others must be blank.
    fields: ClassVar[tuple[str, ...]] = ("endpoint",)
    #: The most messages in one call of `send_messages()`.
    max_batch_size: ClassVar[int] = 1
    #: Whether a success holds only once `verify_endpoint()` has confirmed it.
    needs_verification: ClassVar[bool] = False

    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription

    @abstractmethod
    async def send_messages(
        self, messages: Sequence[Message], context: SendContext
    ) -> list[Result]:
        """Send `messages`, whose ordering keys differ, and return their results in order.

        It runs on the hub's event loop, so it must not block or query the database. It may
        return results for only the first messages. The rest are passed to the next call.
        """

    def validate_subscription(self) -> None:
        """Raise `ValidationError`, keyed by field, if the subscription's fields are invalid."""

    def validate_customer_access(self) -> None:
        """Raise `ValidationError` unless a customer may choose this endpoint through the API."""
        raise ValidationError({"sink": "This sink is not available through the API."})

    def verify_endpoint(self, since: datetime) -> bool:
        """Return whether the messages that the endpoint accepted since `since` have arrived."""
        return True

    def redact_endpoint(self, endpoint: str) -> str:
        """Return the part of `endpoint` that is not secret."""
        return self.subscription.sink

    def reject_unused_fields(self) -> None:
        """Raise `ValidationError` for each field that is set and is not in `fields`."""
        errors = {
            name: f"The sink {self.subscription.sink!r} does not use this field. Leave it blank."
            for name in ENDPOINT_FIELDS
            if name not in self.fields and getattr(self.subscription, name)
        }
        if errors:
            raise ValidationError(errors)


class PullSink(Sink):
    """Has no endpoint: the customer reads the deliveries from `GET /v1/events`."""

    fields = ()

    async def send_messages(
        self, messages: Sequence[Message], context: SendContext
    ) -> list[Result]:
        return [Result("A pull subscription has no endpoint")]

    def validate_customer_access(self) -> None:
        pass


class UnknownSink(Sink):
    """Replaces a sink that this process has not registered. Its deliveries are retried."""

    fields = ENDPOINT_FIELDS

    async def send_messages(
        self, messages: Sequence[Message], context: SendContext
    ) -> list[Result]:
        return [Result(f"The sink {self.subscription.sink!a} is not registered in this process")]
