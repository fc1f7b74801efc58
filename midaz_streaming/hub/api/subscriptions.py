"""The routes under `/v1/subscriptions`. Each view's docstring is its OpenAPI description."""

from typing import Annotated, Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import F
from django.http import HttpRequest
from ninja import Path, Router, Status
from ninja.errors import HttpError
from pydantic import Field

from midaz_streaming.hub import repository
from midaz_streaming.hub.api import access, schemas
from midaz_streaming.hub.api.schemas import SubscriptionDetails, build_responses
from midaz_streaming.hub.catch_up import FutureTimeError
from midaz_streaming.hub.models import Subscription
from midaz_streaming.hub.probe import send_test_events
from midaz_streaming.hub.sinks import WEBHOOK
from midaz_streaming.hub.sinks.aws import AwsSink, compute_external_id
from midaz_streaming.hub.sinks.base import ENDPOINT_FIELDS

router = Router(tags=["subscriptions"])

ObjectId = Path[Annotated[int, Field(ge=1, le=schemas.MAX_ID)]]
_DETAILS = build_responses(200, SubscriptionDetails)
_DESTINATION_FIELDS = ("sink", *ENDPOINT_FIELDS)


@router.get("/tenant", response=build_responses(200, schemas.TenantDetails))
def get_tenant(request: HttpRequest) -> Any:
    """Return the authenticated tenant, and the external id that its AWS roles must require."""
    tenant_id = access.get_tenant_id(request)
    return {"tenant_id": tenant_id, "aws_external_id": compute_external_id(tenant_id)}


@router.get("/subscriptions", response=build_responses(200, schemas.SubscriptionList))
def list_subscriptions(request: HttpRequest) -> Any:
    """List all subscriptions, oldest first."""
    subscriptions = access.filter_subscriptions(request).select_related("catch_up").order_by("id")
    return {"data": list(map(schemas.serialize_subscription, subscriptions))}


@router.post("/subscriptions", response=build_responses(201, SubscriptionDetails))
def create_subscription(request: HttpRequest, body: schemas.NewSubscription) -> Any:
    """Create a subscription. It receives the events that the hub reads from now on."""
    subscription = Subscription(tenant_id=access.get_tenant_id(request), **body.model_dump())
    _validate_subscription(request, subscription, has_new_destination=True)
    counter = access.filter_rate_limit(subscription.tenant_id, access.REQUEST_QUOTA)
    with transaction.atomic(counter.db):
        # The tenant's counter row is the lock that makes the limit exact.
        counter.update(request_count=F("request_count"))
        if access.filter_subscriptions(request).count() >= access.MAX_SUBSCRIPTIONS:
            raise HttpError(409, f"A tenant may have {access.MAX_SUBSCRIPTIONS} subscriptions.")
        subscription.save()
    return Status(201, schemas.serialize_subscription(subscription))


@router.get("/subscriptions/{subscription_id}", response=_DETAILS)
def get_subscription(request: HttpRequest, subscription_id: ObjectId) -> Any:
    """Return one subscription."""
    return schemas.serialize_subscription(load_subscription(request, subscription_id))


@router.patch("/subscriptions/{subscription_id}", response=_DETAILS)
def update_subscription(
    request: HttpRequest, subscription_id: ObjectId, body: schemas.SubscriptionChanges
) -> Any:
    """Change the given fields. A new endpoint, or `enabled: true`, retries what is waiting."""
    subscription = load_subscription(request, subscription_id)
    changes = body.model_dump(exclude_unset=True)
    enabled = changes.pop("enabled", None)
    old_destination = _get_destination(subscription)
    vars(subscription).update(changes)
    has_new_destination = _get_destination(subscription) != old_destination
    if changes:
        _validate_subscription(request, subscription, has_new_destination)
    with repository.lock_subscriptions(subscription.get_database(), [subscription_id]):
        stored = load_subscription(request, subscription_id)
        # Two concurrent changes could combine into a destination that was never validated.
        if _get_destination(stored) != old_destination:
            raise HttpError(409, "Another request changed this subscription. Try again.")
        subscription.save(update_fields=changes)
        if enabled is False:
            subscription.disable()
        elif enabled or (has_new_destination and stored.enabled):
            subscription.resume()
    return schemas.serialize_subscription(subscription)


@router.delete("/subscriptions/{subscription_id}", response=build_responses(204, None))
def delete_subscription(request: HttpRequest, subscription_id: ObjectId) -> Any:
    """Delete a subscription and its deliveries."""
    load_subscription(request, subscription_id).delete()
    return Status(204, None)


@router.post("/subscriptions/{subscription_id}/rotate-secret", response=_DETAILS)
def rotate_secret(request: HttpRequest, subscription_id: ObjectId) -> Any:
    """Generate a new signing secret. The old one also signs for 24 hours."""
    subscription = load_subscription(request, subscription_id)
    if subscription.sink != WEBHOOK:
        raise HttpError(409, "Only a webhook has a secret.")
    try:
        subscription.rotate_secret()
    except ValidationError as error:
        raise HttpError(409, error.messages[0]) from None
    return schemas.serialize_subscription(subscription)


@router.post("/subscriptions/{subscription_id}/revoke-old-secrets", response=_DETAILS)
def revoke_old_secrets(request: HttpRequest, subscription_id: ObjectId) -> Any:
    """Sign with the current secret only."""
    subscription = load_subscription(request, subscription_id)
    subscription.revoke_old_secrets()
    return schemas.serialize_subscription(subscription)


@router.post(
    "/subscriptions/{subscription_id}/test", response=build_responses(200, schemas.TestResult)
)
def send_test_event(request: HttpRequest, subscription_id: ObjectId) -> Any:
    """Send a `hub.test` event, and return the endpoint's response."""
    subscription = load_subscription(request, subscription_id)
    access.consume_quota(subscription.tenant_id, access.OUTBOUND_QUOTA)
    [result] = send_test_events([subscription])
    return schemas.TestResult(
        succeeded=result.delivered,
        result=result.text,
        status=result.status,
        response=result.response.decode(errors="replace"),
    )


@router.post(
    "/subscriptions/{subscription_id}/replay", response=build_responses(202, schemas.ReplayDetails)
)
def replay_subscription(
    request: HttpRequest, subscription_id: ObjectId, body: schemas.ReplayRequest
) -> Any:
    """Send the matching events since a time, including those that were delivered before."""
    subscription = load_subscription(request, subscription_id)
    access.consume_quota(subscription.tenant_id, access.OUTBOUND_QUOTA)
    try:
        history = subscription.replay_since(body.since)
    except FutureTimeError as error:
        raise ValidationError({"since": str(error)}) from None
    details = schemas.ReplayDetails(
        available_since=history.available_since, is_complete=history.is_complete
    )
    return Status(202, details)


def load_subscription(request: HttpRequest, subscription_id: int) -> Subscription:
    """Return one of the authenticated tenant's subscriptions, or answer 404."""
    return access.get_object(access.filter_subscriptions(request), subscription_id)


def _get_destination(subscription: Subscription) -> list[object]:
    return [getattr(subscription, name) or None for name in _DESTINATION_FIELDS]


def _validate_subscription(
    request: HttpRequest, subscription: Subscription, has_new_destination: bool
) -> None:
    subscription.clean_fields(
        exclude=[field.name for field in Subscription._meta.fields if not field.editable]
    )
    sink = subscription.get_sink()
    if isinstance(sink, AwsSink):
        access.consume_quota(subscription.tenant_id, access.OUTBOUND_QUOTA)
    # Before `clean()`, which contacts the endpoint's service.
    if has_new_destination:
        subscription.endpoint = subscription.endpoint.strip()
        sink.validate_customer_access()
    subscription.clean()
    if subscription.tenant_id != access.get_tenant_id(request):  # `clean()` strips spaces.
        raise HttpError(403, "The tenant's id must not start or end with a space.")
