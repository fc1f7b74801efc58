"""One seeded run. The seed fixes the faults and their order, but not the timing."""

import random
import time
from collections import Counter

from tests.chaos import auditing, checker
from tests.chaos.deployment import TOPIC, Deployment
from tests.chaos.faults import catch_up_consumers, list_faults
from tests.chaos.postgresql import Restorable
from tests.processes import Processes
from tests.servers import Kafka, KafkaCluster, PostgreSQL, wait_until


def run_chaos(transaction_count, seed, *, outbox=True, round_count=1, cluster=False):
    """Return the statistics and the violations, each by name."""
    rng = random.Random(seed)
    faults = list_faults(outbox=outbox, cluster=cluster)
    schedule = list(faults) * round_count
    rng.shuffle(schedule)
    with (
        Restorable() as ledger_server,
        PostgreSQL() as consumer_server,
        KafkaCluster() if cluster else Kafka() as kafka,
        Processes(
            DJANGO_SETTINGS_MODULE="tests.chaos.settings",
            DATABASE_URL=ledger_server.create("chaos"),
            STREAMING_ENABLED="true",
            STREAMING_BROKERS=kafka.address,
            STREAMING_CLOUDEVENTS_SOURCE="ledger",
            STREAMING_OUTBOX=str(outbox),
        ) as processes,
    ):
        kafka.create_topic(TOPIC, 4, {"min.insync.replicas": "2" if cluster else "1"})
        deployment = Deployment(
            ledger_server, consumer_server, kafka, processes, transaction_count, rng
        )
        processes.env["CHAOS_OUTAGE_FILE"] = str(deployment.outage_file)
        deployment.create_databases()
        deployment.start_all_processes()
        inject_faults(deployment, [(name, faults[name]) for name in schedule])
        finish_run(deployment)
        statistics, violations = check_run(deployment)
        check_audit = auditing.check_audit if outbox else auditing.check_repair
        audit_statistics, audit_violations = check_audit(deployment)
    statistics |= audit_statistics
    violations |= audit_violations
    print(f"Outbox {'on' if outbox else 'off'}, seed {seed}: {transaction_count:,} transactions")
    print("  " + "; ".join(f"{name} x{count}" for name, count in sorted(Counter(schedule).items())))
    print("  " + ", ".join(f"{count:,} {name}" for name, count in statistics.items()))
    print("  " + ", ".join(f"{name} {count}" for name, count in violations.items()), flush=True)
    return statistics, violations


def inject_faults(deployment, schedule):
    """Inject each fault when the writers are 30% through their share of the transactions."""
    step = deployment.transaction_count // (len(schedule) + 1)
    for index, (name, inject_fault) in enumerate(schedule, 1):
        deployment.set_write_limit(step * index)
        deployment.wait_for_number(step * (index - 0.7))
        started_at = time.monotonic()
        try:
            inject_fault(deployment)
        except AssertionError:
            print_outbox(deployment)
            raise
        print(f"{name}: {time.monotonic() - started_at:.0f} s", flush=True)


def finish_run(deployment):
    """Let the writers finish, and then publish and consume all that is left."""
    deployment.set_write_limit(deployment.transaction_count * 10)
    for writer in deployment.members["writer"]:
        writer.wait_for_exit(seconds=900)
    # `--once` skips the drafts whose heartbeat a killed writer has just renewed.
    count_heartbeats = (
        "SELECT COUNT(*) FROM midaz_streaming_lease WHERE name ^@ 'open:' AND expires > %s"
    )
    wait_until(lambda: not deployment.query_value(count_heartbeats, time.time() * 1000), 30, 0.5)
    deployment.processes.start_command("streaming_relay", "--once").wait_for_exit()
    deployment.stop_processes(["relay", *deployment.groups])
    catch_up_consumers(deployment)


def print_outbox(deployment):
    select = (
        "SELECT id, family, due, event_key, reason, last_error FROM midaz_streaming_outboxevent"
    )
    with deployment.connect_to_ledger() as database:
        for row in database.execute(f"{select} ORDER BY id LIMIT 50"):
            print("Left in the outbox:", *row)


def check_run(deployment):
    records = deployment.read_all_records()
    timelines = deployment.read_timelines()
    print_outbox(deployment)
    statistics, violations = checker.check_events(timelines, records)
    violations["mishandled ordering keys"] = violations["wrong balances"] = 0
    split_keys = checker.find_split_keys(records, checker.find_restored_subjects(timelines))
    for group in deployment.groups.values():
        with deployment.connect_to_group(group) as database:
            totals = database.execute("SELECT alias, total FROM ledger_position").fetchall()
            handled = database.execute("SELECT id FROM chaos_handled ORDER BY position")
            handled_ids = [event_id for (event_id,) in handled]
        # A snapshot may lack the events whose changes an earlier restore has undone.
        missed_timelines = timelines[: group.missed_restore_count]
        ignored_subjects = checker.find_restored_subjects([*missed_timelines, timelines[-1]])
        violations["mishandled ordering keys"] += checker.count_mishandled_keys(
            records, handled_ids, ignored_subjects, split_keys
        )
        seen_timelines = timelines[group.missed_restore_count :]
        wrong_balance_count = checker.count_wrong_balances(seen_timelines, records, totals)
        if wrong_balance_count:
            print("Wrong balances:", wrong_balance_count, "in", group.name)
        violations["wrong balances"] += wrong_balance_count
    return statistics, violations
