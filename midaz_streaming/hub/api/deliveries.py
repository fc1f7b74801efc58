"""The routes of deliveries and events. Each view's docstring is its OpenAPI description."""

from typing import Annotated, Any

import msgspec
from django.http import HttpRequest, HttpResponse
from ninja import Query, Router, Status
from ninja.errors import HttpError
from pydantic import BaseModel, Field

from midaz_streaming.hub import feed, repository
from midaz_streaming.hub.api import access, schemas
from midaz_streaming.hub.api.schemas import DeliveryDetails, build_responses
from midaz_streaming.hub.api.subscriptions import ObjectId, load_subscription
from midaz_streaming.hub.models import DELIVERY_STATES, Attempt, Delivery, Subscription
from midaz_streaming.hub.sinks import PULL

router = Router(tags=["deliveries"])

SubscriptionId = Annotated[int, Field(ge=1, le=schemas.MAX_ID)]


class DeliveryQuery(BaseModel):
    subscription_id: SubscriptionId | None = None
    state: schemas.DeliveryState | None = None
    cursor: str | None = Field(None, pattern=r"^[0-9]{1,18}$")
    limit: int = Field(100, ge=1, le=access.MAX_PAGE_SIZE)


class EventQuery(BaseModel):
    subscription_id: SubscriptionId | None = Field(
        None, description="Optional with a cursor, or if there is one pull subscription."
    )
    # The subscription's id and the position.
    cursor: str | None = Field(None, pattern=r"^[0-9]{1,18}-[0-9]{1,18}$")
    limit: int = Field(100, ge=1, le=access.MAX_PAGE_SIZE)


@router.get("/deliveries", response=build_responses(200, schemas.DeliveryPage))
def list_deliveries(request: HttpRequest, query: Query[DeliveryQuery]) -> Any:
    """List deliveries, newest first."""
    deliveries = access.filter_deliveries(request).defer("body").order_by("-id")
    if query.subscription_id:
        deliveries = deliveries.filter(
            subscription=load_subscription(request, query.subscription_id)
        )
    if query.state:
        deliveries = deliveries.filter(DELIVERY_STATES[query.state])
    if query.cursor:
        deliveries = deliveries.filter(id__lt=int(query.cursor))
    rows = list(deliveries[: query.limit + 1])
    page = rows[: query.limit]
    return {
        "data": list(map(schemas.serialize_delivery, page)),
        "next_cursor": str(page[-1].id) if len(rows) > len(page) else None,
    }


@router.get("/deliveries/{delivery_id}", response=build_responses(200, DeliveryDetails))
def get_delivery(request: HttpRequest, delivery_id: ObjectId) -> Any:
    """Return one delivery."""
    return schemas.serialize_delivery(_load_delivery(request, delivery_id))


@router.get(
    "/deliveries/{delivery_id}/attempts", response=build_responses(200, schemas.AttemptList)
)
def list_attempts(request: HttpRequest, delivery_id: ObjectId) -> Any:
    """List a delivery's first attempt and its latest ones, oldest first."""
    delivery = _load_delivery(request, delivery_id)
    attempts = Attempt.objects.using(delivery._state.db).filter(delivery=delivery)
    return {"data": list(map(schemas.serialize_attempt, attempts.order_by("number")))}


@router.post("/deliveries/{delivery_id}/replay", response=build_responses(202, DeliveryDetails))
def replay_delivery(request: HttpRequest, delivery_id: ObjectId) -> Any:
    """Send a delivery now, even if it was delivered before."""
    _load_delivery(request, delivery_id)
    if not repository.replay_deliveries(access.filter_deliveries(request).filter(id=delivery_id)):
        raise HttpError(409, "The delivery is being sent right now.")
    return Status(202, schemas.serialize_delivery(_load_delivery(request, delivery_id)))


@router.post("/deliveries/{delivery_id}/skip", response=build_responses(200, DeliveryDetails))
def skip_delivery(request: HttpRequest, delivery_id: ObjectId) -> Any:
    """Stop sending a delivery, so that the later events of its ordering key are sent."""
    _load_delivery(request, delivery_id)
    if not repository.skip_deliveries(access.filter_deliveries(request).filter(id=delivery_id)):
        raise HttpError(409, "The delivery has finished, or is being sent right now.")
    return schemas.serialize_delivery(_load_delivery(request, delivery_id))


@router.get("/events", response=build_responses(200, schemas.EventPage), tags=["events"])
def list_events(request: HttpRequest, query: Query[EventQuery]) -> HttpResponse:
    """Return the events of a pull subscription that follow `cursor`."""
    subscription_id, position = query.subscription_id, None
    if query.cursor:
        subscription_id, position = map(int, query.cursor.split("-"))
        if query.subscription_id not in (None, subscription_id):
            raise HttpError(400, "The cursor belongs to another subscription.")
    subscription = _load_pull_subscription(request, subscription_id)
    try:
        page = feed.read_page(subscription, position, query.limit)
    except feed.UnknownCursorError as error:
        raise HttpError(400, str(error)) from None
    except feed.ExpiredCursorError as error:
        raise HttpError(410, str(error)) from None
    document = {
        # The stored bytes, since parsing them could round a number.
        "data": list(map(msgspec.Raw, page.bodies)),
        "next_cursor": f"{subscription.id}-{page.position}",
        "has_more": page.has_more,
    }
    return HttpResponse(msgspec.json.encode(document), content_type="application/json")


def _load_delivery(request: HttpRequest, delivery_id: int) -> Delivery:
    return access.get_object(access.filter_deliveries(request).defer("body"), delivery_id)


def _load_pull_subscription(request: HttpRequest, subscription_id: int | None) -> Subscription:
    if subscription_id is None:
        subscriptions = list(access.filter_subscriptions(request).filter(sink=PULL)[:2])
        if len(subscriptions) != 1:
            raise HttpError(400, "Give the subscription_id of a pull subscription.")
        return subscriptions[0]
    subscription = load_subscription(request, subscription_id)
    if subscription.sink != PULL:
        raise HttpError(409, "Only a pull subscription has events to read.")
    return subscription
