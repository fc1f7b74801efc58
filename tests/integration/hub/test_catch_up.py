"""`Subscription.replay_since()`, on Apache Kafka."""

from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka import Producer, TopicPartition

from midaz_streaming.hub.catch_up import CatchUpError
from midaz_streaming.hub.models import CatchUp, Delivery, Subscription
from tests.browser import open_admin_browser
from tests.integration.hub.conftest import ApiClient, create_subscription
from tests.servers import wait_until
from tests.support import parametrize_databases

pytestmark = pytest.mark.slow
NOW = datetime.now(UTC).replace(microsecond=0)


def build_past_record(hub, event_id, hours_ago, **attributes):
    timestamp = int((NOW - timedelta(hours=hours_ago)).timestamp() * 1000)
    return hub.build_record(event_id, **attributes) | {"timestamp": timestamp}


@parametrize_databases("postgresql", "sqlite", "mysql")
def test_catch_up_sends_missed_events_in_order_to_one_subscription(
    hub, receiver, configure, client
):
    configure(**hub.settings)
    hub.create_subscription("/early")
    waiting = hub.create_subscription("/waiting", event_types=["transaction.*"], enabled=False)
    hub.write_records(
        build_past_record(hub, "old", 5),
        build_past_record(hub, "first", 3),
        build_past_record(hub, "foreign", 3, tenantid="other"),
        build_past_record(hub, "fee", 2, key="fee_charge.applied"),
        build_past_record(hub, "second", 2),
        build_past_record(hub, "second", 2),
    )
    worker = hub.start_process()
    wait_until(lambda: len(receiver.calls["/early"]) == 4)
    late = hub.create_subscription("/late", event_types=["transaction.*"], enabled=False)
    pull = create_subscription("", sink="pull", event_types=["transaction.*"])
    # A transaction marker ends the partition.
    producer = Producer(
        {
            "bootstrap.servers": hub.kafka.address,
            "transactional.id": hub.producer.source,
            "partitioner": "murmur2_random",
        }
    )
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(**hub.build_record("third"))
    producer.commit_transaction()
    wait_until(late.deliveries.exists)

    since = NOW - timedelta(hours=4)
    for subscription in (late, waiting):
        history = subscription.replay_since(since)
        subscription.resume()
    assert history == (NOW - timedelta(hours=5), True)
    api = ApiClient(client, "default")
    body = {"since": since.isoformat()}
    assert api.send_request("POST", f"subscriptions/{pull.pk}/replay", body, status=202)[
        "is_complete"
    ]
    hub.write_records(hub.build_record("fourth"))
    wait_until(lambda: not CatchUp.objects.exclude(due=None).exists())
    wait_until(
        lambda: all(
            "fourth" in receiver.list_event_ids(path) for path in ("/early", "/late", "/waiting")
        )
    )
    worker.stop()

    expected_ids = ["first", "second", "third", "fourth"]
    assert receiver.list_event_ids("/late") == expected_ids
    assert receiver.list_event_ids("/waiting") == ["old", *expected_ids]
    assert [event["id"] for event in api.send_request("GET", "events")["data"]] == expected_ids
    assert sorted(receiver.list_event_ids("/early")) == sorted(["old", "fee", *expected_ids])


def test_admin_catch_up_shows_kafka_history_and_runs_in_next_hub(hub, receiver, configure):
    hub.write_records(*(build_past_record(hub, f"e{hours}", hours) for hours in (5, 3, 1)))
    [partition] = {record.partition for record in hub.producer.read()}
    admin_client = hub.kafka.create_admin_client()
    for future in admin_client.delete_records(
        [TopicPartition(hub.producer.topic, partition, 1)]
    ).values():
        future.result()
    subscription = hub.create_subscription("/hook")
    with open_admin_browser("midaz_streaming_hub", hub.processes) as operator:
        operator.log_in_staff(f"subscription/{subscription.pk}/change/", "change_subscription")
        for is_canceled in (True, False):
            operator.click_button("Send past events")
            oldest_time = f"{NOW - timedelta(hours=3):%Y-%m-%d %H:%M:%S} UTC"
            operator.assert_text(
                "#kafka-history", f"back to {oldest_time}, and has deleted earlier"
            )
            operator.page.fill("#id_since", "2999-01-01T00:00")
            operator.click_button("Yes, send them")
            operator.assert_text(".errorlist", "in the future")
            operator.save_screenshot("catch-up")
            operator.page.fill("#id_since", "2020-01-01T00:00")
            operator.click_button("Yes, send them")
            operator.assert_text(".field-get_status", "Catching up")
            if is_canceled:
                operator.click_button("Cancel the catch-up")
                operator.assert_text(".field-get_status", "Active")
        hub.run_until_idle()
        operator.page.reload()
        operator.assert_text(".field-get_catch_up", "Finished: queued 2 events since 2020-01-01")
        operator.save_screenshot("caught-up")
    assert receiver.list_event_ids("/hook") == ["e3", "e1"]
    assert Delivery.objects.count() == 2

    with pytest.raises(CatchUpError, match="STREAMING_CONSUMER_APPS"):
        Subscription.objects.get().replay_since(NOW)
    configure(**hub.settings)
    with pytest.raises(CatchUpError, match="in the future"):
        subscription.replay_since(NOW + timedelta(days=1))
