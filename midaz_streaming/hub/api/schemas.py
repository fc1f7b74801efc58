"""The request and response bodies of the customers' API."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from midaz_streaming.hub.models import (
    MAX_ENDPOINT_LENGTH,
    MAX_PEM_LENGTH,
    Attempt,
    Delivery,
    Subscription,
    normalize_patterns,
)
from midaz_streaming.hub.sinks import WEBHOOK

MAX_ID = 2**63 - 1
MAX_PATTERN_COUNT = 100
_ONE_LINE = r"^[^\x00-\x1f\x7f]*$"

type DeliveryState = Literal["pending", "delivered", "skipped", "failed"]
Pattern = Annotated[str, Field(min_length=1, max_length=257, examples=["transaction.*"])]
Pem = Annotated[str, Field(max_length=MAX_PEM_LENGTH, pattern=r"^[\t\n\r -~]*$")]


class Error(BaseModel):
    detail: str
    errors: dict[str, list[str]] = Field(description="The messages for each invalid field.")


def build_responses(status: int, schema: Any) -> dict[Any, Any]:
    """Return the responses of an operation: `schema`, and the errors that any can have."""
    return {status: schema, frozenset({400, 401, 403, 404, 409, 410, 413, 422, 429, 503}): Error}


class SubscriptionChanges(BaseModel):
    """The fields of a subscription that a customer can set."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: str = Field("", max_length=100, pattern=_ONE_LINE)
    event_types: list[Pattern] = Field(["*"], min_length=1, max_length=MAX_PATTERN_COUNT)
    source: str = Field("", max_length=223, pattern=r"^[a-z0-9_-]*$")
    sink: str = Field(WEBHOOK, max_length=16, examples=["webhook", "pull", "sqs", "eventbridge"])
    endpoint: str = Field("", max_length=MAX_ENDPOINT_LENGTH, pattern=_ONE_LINE)
    headers: dict[str, str] = Field({}, description="Replaces all custom headers.")
    client_certificate: Pem = ""
    client_key: Pem = ""
    ca_certificate: Pem = ""
    role_arn: str = Field("", max_length=2048, pattern=_ONE_LINE)
    enabled: bool = True


class NewSubscription(SubscriptionChanges):
    """A subscription to create."""

    event_types: list[Pattern] = Field(min_length=1, max_length=MAX_PATTERN_COUNT)


class CatchUpState(BaseModel):
    since: datetime
    finished: bool
    event_count: int


class SubscriptionDetails(BaseModel):
    id: int
    name: str
    event_types: list[str]
    source: str
    sink: str
    endpoint: str
    header_names: list[str]
    client_certificate: str
    ca_certificate: str
    role_arn: str
    secret: str | None = Field(description="A webhook's signing secret.")
    enabled: bool
    disabled_reason: str
    failing_since: datetime | None
    catch_up: CatchUpState | None


class SubscriptionList(BaseModel):
    data: list[SubscriptionDetails]


class TenantDetails(BaseModel):
    tenant_id: str
    aws_external_id: str


class TestResult(BaseModel):
    succeeded: bool
    result: str
    status: int | None
    response: str


class ReplayRequest(BaseModel):
    since: AwareDatetime


class ReplayDetails(BaseModel):
    available_since: datetime | None = Field(description="How far back the events reach.")
    is_complete: bool = Field(description="Whether no earlier event has been deleted.")


class DeliveryDetails(BaseModel):
    id: int
    subscription_id: int
    event_id: str
    event_key: str
    source: str
    subject: str
    webhook_id: str
    state: DeliveryState
    blocked: bool = Field(description="Whether it waits for an earlier event of its ordering key.")
    attempt_count: int
    last_result: str
    created_at: datetime


class DeliveryPage(BaseModel):
    data: list[DeliveryDetails]
    next_cursor: str | None


class AttemptDetails(BaseModel):
    number: int
    started_at: datetime
    duration_ms: int
    endpoint: str
    succeeded: bool
    status: int | None
    result: str
    response: str


class AttemptList(BaseModel):
    data: list[AttemptDetails]


class EventPage(BaseModel):
    data: list[dict[str, Any]] = Field(description="Events in the CloudEvents JSON format.")
    next_cursor: str
    has_more: bool


def serialize_subscription(subscription: Subscription) -> SubscriptionDetails:
    """Return a subscription without its header values and its private key."""
    catch_up_state = None
    if catch_up := subscription.get_catch_up():
        catch_up_state = CatchUpState(
            since=_convert_time(catch_up.since),
            finished=catch_up.is_finished,
            event_count=catch_up.event_count,
        )
    failing_since = subscription.failing_since
    return SubscriptionDetails(
        id=subscription.id,
        name=subscription.name,
        event_types=normalize_patterns(subscription.event_types),
        source=subscription.source,
        sink=subscription.sink,
        endpoint=subscription.endpoint,
        header_names=list(subscription.headers or ()),
        client_certificate=subscription.client_certificate,
        ca_certificate=subscription.ca_certificate,
        role_arn=subscription.role_arn,
        secret=subscription.secret if subscription.sink == WEBHOOK else None,
        enabled=subscription.enabled,
        disabled_reason=subscription.disabled_reason,
        failing_since=failing_since.astimezone(UTC) if failing_since else None,
        catch_up=catch_up_state,
    )


def serialize_delivery(delivery: Delivery) -> DeliveryDetails:
    """Return a delivery without its body."""
    return DeliveryDetails(
        id=delivery.id,
        subscription_id=delivery.subscription_id,
        event_id=delivery.event_id,
        event_key=delivery.event_key,
        source=delivery.source,
        subject=delivery.get_subject(),
        webhook_id=delivery.message_id,
        state=delivery.state,  # type: ignore[arg-type]
        blocked=delivery.is_blocked,
        attempt_count=delivery.attempts,
        last_result=delivery.last_error,
        created_at=_convert_time(delivery.created),
    )


def serialize_attempt(attempt: Attempt) -> AttemptDetails:
    """Return an attempt with its decrypted endpoint and response."""
    return AttemptDetails(
        number=attempt.number,
        started_at=_convert_time(attempt.started_at),
        duration_ms=attempt.duration_ms,
        endpoint=attempt.endpoint,
        succeeded=attempt.succeeded,
        status=attempt.status,
        result=attempt.result,
        response=attempt.response,
    )


def _convert_time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
