"""Updates a subscription from its attempts: failing, paused, disabled or awaiting verification."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from math import ceil

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from midaz_streaming.db.sql import build_id_list, execute_sql
from midaz_streaming.hub import repository
from midaz_streaming.hub.models import Delivery, Subscription
from midaz_streaming.hub.repository import AttemptReport, DeliveryRepository, build_time
from midaz_streaming.hub.signals import subscription_disabled
from midaz_streaming.hub.sinks import get_sink_class
from midaz_streaming.logs import logger

DISABLE_AFTER = timedelta(hours=120)


def update_subscriptions(using: str, reports: Sequence[AttemptReport]) -> None:
    """Apply `reports` to their subscriptions, which the current transaction has locked."""
    working: dict[int, Subscription] = {}
    failures = []
    for report in reports:
        if report.result.delivered:
            working[report.subscription.id] = report.subscription
        elif not report.result.final:
            failures.append(report)
    if working:
        _filter_ids(using, working).filter(failing_since__isnull=False).update(failing_since=None)
    unverified_ids = [pk for pk in working if get_sink_class(working[pk].sink).needs_verification]
    if unverified_ids:
        unverified = _filter_ids(using, unverified_ids).filter(unverified_since=None)
        unverified.update(unverified_since=build_time(using))
    if failures:
        _apply_failures(using, failures, working)


def _apply_failures(
    using: str, failures: list[AttemptReport], working_ids: Collection[int]
) -> None:
    enabled = _filter_ids(using, {report.subscription.id for report in failures}).filter(
        enabled=True
    )
    subscriptions = {subscription.id: subscription for subscription in enabled}
    now = timezone.now()
    newly_failing_ids = set()
    paused_ids = defaultdict(set)
    disabled_reasons = {}
    for report in failures:
        subscription = subscriptions.get(report.subscription.id)
        if subscription is None or not subscription.is_decrypted:
            continue
        if subscription.endpoint != report.subscription.endpoint:
            continue  # The result is that of a former endpoint.
        if report.result.gone:
            disabled_reasons[subscription] = Subscription.DisabledReason.GONE
        elif report.result.retry_after:
            paused_ids[ceil(report.result.retry_after)].add(subscription.id)
        if subscription.id in working_ids:
            continue
        if subscription.failing_since is None:
            newly_failing_ids.add(subscription.id)
        elif now - subscription.failing_since >= DISABLE_AFTER:
            disabled_reasons.setdefault(subscription, Subscription.DisabledReason.FAILING)
    if newly_failing_ids:
        _filter_ids(using, newly_failing_ids).update(failing_since=now)
    for seconds, ids in paused_ids.items():
        pause_end = build_time(using, seconds)
        _filter_ids(using, ids).filter(paused_until__lt=pause_end).update(paused_until=pause_end)
    for subscription, reason in disabled_reasons.items():
        subscription.enabled = False
        subscription.disabled_reason = reason
        subscription.save(update_fields=["enabled", "disabled_reason"])
        transaction.on_commit(partial(_report_disabled, subscription, reason.label), using)


def _report_disabled(subscription: Subscription, reason: object) -> None:
    logger.error("Disabled subscription %d, because %s.", subscription.id, reason)
    subscription_disabled.send_robust(Subscription, subscription=subscription)


def _filter_ids(using: str, ids: Collection[int]) -> QuerySet[Subscription]:
    return Subscription.objects.using(using).filter(id__in=build_id_list(ids))


def list_unverified_ids(using: str) -> list[int]:
    """Return the subscriptions that have deliveries awaiting `verify_deliveries()`."""
    unverified = Subscription.objects.using(using).filter(unverified_since__isnull=False)
    return list(unverified.values_list("id", flat=True))


def verify_deliveries(using: str, subscription_id: int) -> None:
    """Ask the sink whether its recent deliveries arrived, and queue them again if they did not."""
    queue = DeliveryRepository(using)
    [(check_time,)] = execute_sql(queue.connection, f"SELECT {build_time(using).sql}")
    subscription = _filter_ids(using, [subscription_id]).first()
    if subscription is None or (since := subscription.unverified_since) is None:
        return
    has_arrived = subscription.get_sink().verify_endpoint(datetime.fromtimestamp(since / 1000, UTC))
    delivered = Delivery.objects.using(using).filter(subscription=subscription, delivered=True)
    with queue.open_transaction(), repository.lock_subscriptions(using, [subscription_id]):
        if not has_arrived:
            lost_count = delivered.filter(finished_at__gte=since).update(
                due=build_time(using),
                finished_at=0,
                delivered=False,
                last_error="Queued again, because the endpoint was deleted during the delivery",
            )
            logger.warning(
                "Queued %d deliveries of subscription %d again: its endpoint was deleted.",
                lost_count,
                subscription_id,
            )
        has_later = delivered.filter(finished_at__gte=check_time).exists()
        unchanged = _filter_ids(using, [subscription_id]).filter(unverified_since=since)
        unchanged.update(unverified_since=check_time if has_later else None)
