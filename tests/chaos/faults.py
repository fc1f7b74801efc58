"""The faults. Each is a function of the `Deployment`."""

import signal
import time
from contextlib import contextmanager
from functools import partial
from uuid import UUID

import psycopg
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from tests.chaos import checker
from tests.chaos.deployment import TOPIC, ConsumerGroup
from tests.servers import KafkaCluster, wait_until


def kill_process(role, deployment):
    deployment.replace_process(role, deployment.rng.choice(deployment.members[role]))


def kill_writer_between_operations(deployment):
    deployment.start_writer("post_and_crash").wait_for_exit(-signal.SIGKILL)


def run_pausing_writers(deployment):
    """Pause between a transaction and its operations: in a script, and with skewed clocks."""
    writers = [
        deployment.start_writer("post_from_pausing_script"),
        deployment.start_writer("post_with_skewed_clock", -15),
        deployment.start_writer("post_with_skewed_clock", 15),
    ]
    for writer in writers:
        writer.wait_for_exit()


def update_row_without_pause(deployment):
    """One writer of an invoice is killed while another goes on. Its events must still flow."""
    invoice_id = UUID(int=deployment.rng.getrandbits(128), version=4)
    killed, surviving = (
        deployment.start_writer("update_invoice", invoice_id.int) for _ in range(2)
    )
    count_changes = "SELECT COUNT(*) FROM chaos_entity_history WHERE id = %s"
    wait_until(lambda: deployment.query_value(count_changes, invoice_id) >= 20, 60, 0.2)
    killed.kill()
    killed.wait()
    change_count = deployment.query_value(count_changes, invoice_id)

    def count_events():
        records = checker.list_first_arrivals(deployment.read_topic())
        return sum(checker.get_subject(record) == str(invoice_id) for record in records)

    wait_until(lambda: count_events() > change_count, 40, 3)
    assert surviving.poll() is None, surviving.output
    surviving.terminate()
    surviving.wait()


def rebalance_consumers(deployment):
    consumers = deployment.members["consumer"]
    consumers.append(deployment.start_process("consumer"))
    consumers.pop(0).terminate()


def fail_dependency(deployment):
    deployment.outage_file.touch()
    time.sleep(deployment.rng.uniform(1, 3))
    deployment.outage_file.unlink()


def kill_broker(deployment):
    deployment.kafka.stop()
    time.sleep(1)
    for _ in range(2):
        kill_process("writer", deployment)
    deployment.kafka.start()


def kill_leader(deployment):
    cluster = deployment.kafka
    broker_id = cluster.kill_leader(TOPIC, deployment.rng.randrange(4))
    for _ in range(2):
        kill_process("writer", deployment)
    time.sleep(deployment.rng.uniform(3, 6))
    cluster.start_broker(broker_id)
    cluster.wait_until_in_sync(TOPIC)


def restart_each_broker(deployment):
    for broker_id in deployment.kafka.brokers:
        deployment.kafka.restart_broker(broker_id)
        deployment.kafka.wait_until_in_sync(TOPIC)


def erase_disk(deployment):
    cluster = deployment.kafka
    cluster.erase_disk(cluster.find_leader(TOPIC, deployment.rng.randrange(4)))
    cluster.wait_until_in_sync(TOPIC)


@contextmanager
def pause_brokers(deployment):
    kafka = deployment.kafka
    brokers = kafka.brokers.values() if isinstance(kafka, KafkaCluster) else [kafka]
    for broker in brokers:
        broker.pause()
    yield
    for broker in brokers:
        broker.resume()


def stall_brokers(deployment):
    with pause_brokers(deployment):
        time.sleep(deployment.rng.uniform(2, 5))


def crash_databases(deployment):
    deployment.ledger_server.restart()
    deployment.consumer_server.restart()


def restore_database(deployment):
    """The delivery reports of undone rows arrive after new rows have taken their ids."""
    deployment.ledger_server.back_up()
    deployment.advance_writers(40)
    with pause_brokers(deployment):
        deployment.advance_writers(40)
        with (
            deployment.ledger_server.restoring() as abandoned_server,
            psycopg.connect(abandoned_server.url("chaos")) as database,
        ):
            deployment.abandoned_timelines.append(checker.read_timeline(database))
        deployment.advance_writers(100)


def find_poller(deployment):
    """Return the role and the process that hold the poller's lease, if that process is alive."""
    select = "SELECT holder FROM midaz_streaming_lease WHERE name = 'sweep:ledger'"
    holder = deployment.query_value(select) or ""
    for role, processes in deployment.members.items():
        for process in processes:
            if f":{process.pid}:" in holder:
                return role, process
    return None


@contextmanager
def load_poller(deployment):
    """Pause the brokers, and yield the poller once it has events in flight."""
    wait_until(lambda: find_poller(deployment), 60, 0.2)
    with pause_brokers(deployment):
        deployment.start_writer("write_backlog_and_crash").wait_for_exit(-signal.SIGKILL)
        time.sleep(1.5)
        yield wait_until(lambda: find_poller(deployment), 60, 0.2)


def kill_poller(deployment):
    with load_poller(deployment) as (role, process):
        deployment.replace_process(role, process)


def pause_poller(deployment):
    with load_poller(deployment) as (role, process), deployment.connect_to_ledger() as database:
        database.execute("SELECT pg_advisory_xact_lock(0)")  # See `writer.simulate_request`.
        process.send_signal(signal.SIGSTOP)
    wait_until(lambda: find_poller(deployment) not in (None, (role, process)), 60, 0.2)
    time.sleep(deployment.rng.uniform(0, 1))  # It may resume while its successor has its rows.
    process.send_signal(signal.SIGCONT)


def expire_records(deployment):
    """Delete what every group has consumed, as Kafka's retention would."""
    offsets_by_group = [
        deployment.read_committed_offsets(group) for group in deployment.groups.values()
    ]
    start_offsets = {
        partition: min(offsets[partition] for offsets in offsets_by_group)
        for partition in offsets_by_group[0]
    }
    deployment.deleted_records += [
        record
        for record in deployment.read_topic()
        if record.offset < start_offsets[record.partition]
    ]
    admin = deployment.kafka.create_admin_client()
    requests = [TopicPartition(TOPIC, *start) for start in start_offsets.items()]
    for future in admin.delete_records(requests).values():
        future.result()


def add_partitions(deployment):
    partition_count = len(deployment.list_partitions()) + 1
    admin = deployment.kafka.create_admin_client()
    admin.create_partitions([NewPartitions(TOPIC, partition_count)])[TOPIC].result()
    # New processes see the new partition at once, and the others keep their old metadata.
    for _ in range(2):
        kill_process("writer", deployment)


def recreate_topic(deployment):
    """Delete the topic with records that no consumer has read, and recover with `--repair`."""
    deployment.advance_writers(10)
    with deployment.suspend_writers():
        deployment.stop_processes(deployment.groups)
        catch_up_consumers(deployment)
    deployment.advance_writers(40)
    with deployment.suspend_writers():
        deployment.deleted_records += deployment.read_topic()
        partition_count = len(deployment.list_partitions())
        admin = deployment.kafka.create_admin_client()
        admin.delete_topics([TOPIC])[TOPIC].result()
        wait_until(lambda: not deployment.list_partitions())
        deployment.kafka.create_topic(TOPIC, partition_count)
    run_repair(deployment, has_lost_events=True)
    for role in deployment.groups:
        deployment.members[role] = [
            deployment.start_process(role) for _ in deployment.members[role]
        ]


def catch_up_consumers(deployment):
    consumers = [
        deployment.start_consumer(group, "--idle-exit", "2") for group in deployment.groups.values()
    ]
    for consumer in consumers:
        consumer.wait_for_exit(seconds=900)


def run_repair(deployment, *, has_lost_events=False):
    process = deployment.processes.start_command("streaming_audit", "--repair", "--tenant", 0)
    # It exits with 1 if a restore has undone a published transaction, which it can't repair.
    expected_codes = (0, 1) if deployment.abandoned_timelines else (0,)
    assert process.wait(600) in ((1,) if has_lost_events else expected_codes), process.output
    assert "Compared" in process.output and "Traceback" not in process.output, process.output


def run_backfill(deployment):
    process = deployment.processes.start_command("streaming_backfill", "--send", "--tenant", 0)
    # It exits with 1 if it had to leave out rows that the writers were changing.
    assert process.wait(600) == 0 or "0 were parked" in process.output, process.output


def add_late_consumer(deployment):
    name = f"late{len(deployment.groups)}"
    path = deployment.consumer_server.directory / f"{name}.jsonl"
    snapshot = deployment.processes.start_command("streaming_snapshot", "--output", path)
    snapshot.wait_for_exit(seconds=600)
    deployment.consumer_server.create(name, template="template")
    restore_count = len(deployment.abandoned_timelines)
    deployment.groups[name] = ConsumerGroup(name, ["--snapshot", path], restore_count)
    deployment.members[name] = [deployment.start_process(name)]
    time.sleep(deployment.rng.uniform(1, 3))
    kill_process(name, deployment)  # Most likely during the load, which must resume.

    def is_loaded():
        with deployment.connect_to_group(deployment.groups[name]) as database:
            select = "SELECT 1 FROM midaz_streaming_inboxsnapshot WHERE is_complete"
            return database.execute(select).fetchone() or deployment.members[name][0].poll()

    wait_until(is_loaded, 600, 0.5)


def list_faults(*, outbox, cluster):
    """Return the faults by name. Without the outbox, only those that lose events are needed."""
    faults = {
        "writer killed": partial(kill_process, "writer"),
        "writer killed between two operations": kill_writer_between_operations,
        "relay killed": partial(kill_process, "relay"),
        "consumer killed": partial(kill_process, "consumer"),
        "consumers rebalanced": rebalance_consumers,
        "consumers' dependency down": fail_dependency,
        "brokers paused": stall_brokers,
        "databases crashed": crash_databases,
    }
    if cluster:
        faults["leader killed, and two writers with it"] = kill_leader
        faults["rolling restart"] = restart_each_broker
        faults["disk lost"] = erase_disk
    else:
        faults["broker killed, and two writers with it"] = kill_broker
    if outbox:
        faults |= {
            "poller killed": kill_poller,
            "poller paused past its lease": pause_poller,
            "database restored to an earlier point": restore_database,
            "writers paused, some with skewed clocks": run_pausing_writers,
            "row updated without pause": update_row_without_pause,
            "records expired": expire_records,
            "partition added": add_partitions,
            "topic recreated": recreate_topic,
            "repair run": run_repair,
            "backfill run": run_backfill,
            "consumer joined from a snapshot": add_late_consumer,
        }
    return faults
