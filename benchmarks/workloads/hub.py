"""Subscriptions for the hub, and the bare HTTP client that it is compared with."""

import asyncio
import time

import aiohttp
from cryptography.fernet import Fernet
from django.conf import settings
from django.db import connection, transaction
from django.test import Client, override_settings

from benchmarks.workloads.timing import measure_median_seconds
from midaz_streaming.hub.matching import Matcher
from midaz_streaming.hub.models import ApiKey, Feed, FeedEntry, RateLimit, Subscription
from midaz_streaming.testing import build_event

# The concurrency that the hub allows ten subscriptions.
BARE_CLIENT_CONCURRENCY = 80
DELIVERIES = "midaz_streaming_hub_delivery"
PAGE_SIZE = 100
PAGE_COUNT = 10


def create_subscriptions(tenant_count, url):
    Subscription.objects.bulk_create(
        Subscription(tenant_id=f"tenant-{index}", event_types=["transaction.*"], endpoint=url)
        for index in range(tenant_count)
    )


def add_encryption_key():
    keys = [Fernet.generate_key().decode(), *settings.STREAMING_HUB_ENCRYPTION_KEYS]
    override_settings(STREAMING_HUB_ENCRYPTION_KEYS=keys).enable()


def measure_matching(data):
    events = [build_event("transaction.posted", data, tenant_id="tenant-0")]
    matcher = Matcher("default")

    def match_events():
        with transaction.atomic():
            matcher(events)

    return measure_median_seconds(match_events, 300)


def post_stored_bodies(url):
    """Post the bodies of the hub's deliveries, and do nothing else."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT body FROM {DELIVERIES}")
        bodies = iter([bytes(body) for (body,) in cursor.fetchall()])
        cursor.execute(f"TRUNCATE {DELIVERIES} CASCADE")

    async def post_bodies(session):
        for body in bodies:
            async with session.post(url, data=body) as response:
                assert response.status == 204

    async def run_client():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(post_bodies(session) for _ in range(BARE_CLIENT_CONCURRENCY)))

    asyncio.run(run_client())


@override_settings(ROOT_URLCONF="midaz_streaming.hub.urls")
def measure_pull_pages(data, delivery_count):
    """Return the seconds of each of the first and of the last pages of `GET /v1/events`."""
    subscription = Subscription.objects.create(tenant_id="pull", event_types=["*"], sink="pull")
    headers = {"Authorization": f"Bearer {ApiKey.objects.create_token(tenant_id='pull')}"}
    client = Client(headers=headers)
    end_count = PAGE_SIZE * (PAGE_COUNT + 1)
    body = build_event("transaction.posted", data, tenant_id="pull").structured()

    def measure_pages(position):
        durations = []
        for index in range(PAGE_COUNT + 1):
            RateLimit.objects.update(request_count=0)
            start_time = time.perf_counter()
            cursor = f"{subscription.pk}-{position + index * PAGE_SIZE}"
            response = client.get("/v1/events", {"cursor": cursor, "limit": PAGE_SIZE})
            durations.append(time.perf_counter() - start_time)
            assert len(response.json()["data"]) == PAGE_SIZE
        return durations[1:]  # The first page fills the caches.

    _insert_deliveries(subscription, end_count, body, is_read=False)
    first_durations = measure_pages(0)
    # Only the deliveries that are measured have a full body, which saves gigabytes.
    _insert_read_deliveries(subscription, delivery_count - 2 * end_count)
    _insert_deliveries(subscription, end_count, body, is_read=False)
    return first_durations, measure_pages(delivery_count - end_count)


def _insert_deliveries(subscription, row_count, body, *, is_read):
    due, finished_at = (None, int(time.time() * 1000)) if is_read else (0, 0)
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {DELIVERIES} (subscription_id, created, due, delivered, finished_at, "
            "event_id, event_key, source, ordering_key, body) "
            "SELECT %s, 0, %s::bigint, %s, %s, n, 'transaction.posted', 'ledger', "
            "hashint8extended(n, %s), %s FROM generate_series(1, %s) n",
            [subscription.pk, due, is_read, finished_at, time.time_ns(), body, row_count],
        )


def _insert_read_deliveries(subscription, row_count):
    """Leave the tables as paging through `row_count` more deliveries would, but faster."""
    last_entry = FeedEntry.objects.latest("position")
    with transaction.atomic(), connection.cursor() as cursor:
        # This skips the checks of foreign keys, which would take most of the time.
        cursor.execute("SET LOCAL session_replication_role = replica")
        _insert_deliveries(subscription, row_count, b"{}", is_read=True)
        cursor.execute(
            f"INSERT INTO {FeedEntry._meta.db_table} (feed_id, position, delivery_id) "
            f"SELECT %s, id - %s, id FROM {DELIVERIES} WHERE id > %s",
            [subscription.pk, last_entry.delivery_id - last_entry.position, last_entry.delivery_id],
        )
        Feed.objects.update(last_position=last_entry.position + row_count)
    with connection.cursor() as cursor:
        # Autovacuum would have run many times while a customer read this far.
        cursor.execute(f"VACUUM ANALYZE {DELIVERIES}, {FeedEntry._meta.db_table}")
