"""Builds and formats the report of `streaming_status`, whose checks run concurrently."""

from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from midaz_streaming import checks
from midaz_streaming.backends import get_backend_class
from midaz_streaming.backends.kafka import KafkaBackend
from midaz_streaming.conf import SETTINGS, Setting, conf
from midaz_streaming.consumer.registry import registry
from midaz_streaming.contract import headers
from midaz_streaming.models import OutboxEvent
from midaz_streaming.ops import backlog, databases
from midaz_streaming.ops.broker_status import UNREACHABLE, BrokerStatus, check_broker
from midaz_streaming.ops.extensions import status_extensions
from midaz_streaming.ops.problems import Problem
from midaz_streaming.ops.threads import run_in_thread
from midaz_streaming.outbox import table
from midaz_streaming.outbox.record import OutboxStatus
from midaz_streaming.outbox.repository import filter_by_status, list_topics
from midaz_streaming.redaction import describe_error

_TIMEOUT_SECONDS = 7
_MAX_LISTED_PARKED = 5
_SECRET_SETTINGS = frozenset(("sasl_password", "tls_ca_cert", "hub_encryption_keys"))
_DATABASE_REMEDY = "Check DATABASES and the server."


class _DatabaseStatus(NamedTuple):
    # By alias. Empty if the database has no outbox table.
    outbox: dict[str, dict[str, Any]]
    problems: list[Problem]


def build_status_report() -> dict[str, Any]:
    """Return the report that `streaming_status --json` prints."""
    deadline = monotonic() + _TIMEOUT_SECONDS
    errors = checks.find_startup_errors() or checks.check_setting_values()
    problems = [Problem(f"{error.id}: {error.msg}", str(error.hint)) for error in errors]
    topics_by_group = {} if errors else _list_topics_by_group()
    if topics_by_group and (option_errors := KafkaBackend.check()):
        problems += [Problem(error, "Correct the settings.") for error in option_errors]
        topics_by_group = {}

    broker_checks = {
        f"The broker, asked as {group or 'the producer'},": run_in_thread(
            partial(check_broker, topics, group)
        )
        for group, topics in topics_by_group.items()
    }
    database_checks = {
        f"The database {alias!r}": run_in_thread(partial(_check_database, alias))
        for alias in databases.list_write_databases() + databases.list_other_databases()
    }
    extension_checks = {
        f"The check of the {name}": run_in_thread(extension.find_problems)
        for name, extension in status_extensions.items()
        if not errors
    }

    brokers = _collect_results(broker_checks, deadline, problems, "Check STREAMING_KAFKA_OPTIONS.")
    stores = _collect_results(database_checks, deadline, problems, _DATABASE_REMEDY)
    for store in stores:
        problems += store.problems
    for broker in brokers:
        problems += broker.problems
    for result in _collect_results(extension_checks, deadline, problems, _DATABASE_REMEDY):
        problems += result

    # The sender's stored error and the probes can find the same cause.
    problems_by_cause = {problem.cause: problem for problem in problems}
    return {
        "ok": not problems,
        "settings": {setting.name: _describe_setting(setting) for setting in SETTINGS},
        "broker": _get_broker_state(brokers),
        "topics": {name: count for broker in brokers for name, count in broker.topics.items()},
        "outbox": {alias: outbox for store in stores for alias, outbox in store.outbox.items()},
        "lag": {group: lag for broker in brokers for group, lag in broker.lag.items()},
        "retrying": {group: ages for broker in brokers for group, ages in broker.retrying.items()},
        "warnings": list(dict.fromkeys(text for broker in brokers for text in broker.warnings)),
        "problems": [
            {"problem": problem.describe(), "remedy": problem.remedy}
            for problem in problems_by_cause.values()
        ],
    }


def format_status_report(report: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of the text form of `report`."""
    yield "Settings"
    for name, setting in report["settings"].items():
        yield f"  {name} = {setting['value']}  ({setting['from']})"
    yield f"Broker: {report['broker']}"
    for name, partition_count in report["topics"].items():
        yield f"  {name}: {f'{partition_count} partitions' if partition_count else 'missing'}"
    for alias, outbox in report["outbox"].items():
        reasons = [f", {count} {reason}" for reason, count in outbox["parked_by_reason"].items()]
        yield (
            f"Outbox on {alias}: {outbox['backlog']} waiting, the oldest for "
            f"{outbox['oldest_age_seconds']:.0f} s; {outbox['parked']} parked{''.join(reasons)}"
        )
        poller = outbox["sweeper"] or "no process at the moment"
        yield f"  Poller (sends what other processes left behind): {poller}"
        for row in outbox["first_parked"]:
            yield f"  {row['event_key']} {row['event_id']} ({row['reason']}): {row['last_error']}"
    for group, lag in report["lag"].items():
        yield f"Lag of {group}: {lag}"
    for group, retrying in report["retrying"].items():
        yield (
            f"Being retried by {group}: {retrying['events']}, the oldest for "
            f"{retrying['oldest_age_seconds']:.0f} s"
        )
    for warning in report["warnings"]:
        yield f"WARNING: {warning}"
    for problem in report["problems"]:
        yield f"PROBLEM: {problem['problem']}"
        yield f"  Remedy: {problem['remedy']}"
    if not report["problems"]:
        yield "Nothing needs attention."


def _collect_results[T](
    futures: dict[str, Future[T]], deadline: float, problems: list[Problem], error_remedy: str
) -> list[T]:
    """Return the results of `futures`, and add a problem for each that fails or times out."""
    wait(futures.values(), max(0, deadline - monotonic()))
    results = []
    for name, future in futures.items():
        if not future.done():
            remedy = "Check that it is running and reachable."
            problems.append(Problem(f"{name} did not answer in time.", remedy))
        elif error := future.exception():
            problems.append(Problem(f"{name} failed: {describe_error(error)}", error_remedy))
        else:
            results.append(future.result())
    return results


def _list_topics_by_group() -> dict[str | None, list[str]]:
    """Return the topics of each consumer group, and those of the producer under None."""
    topics_by_group: dict[str | None, list[str]] = {}
    if conf.brokers and issubclass(get_backend_class(), KafkaBackend):
        # While publishing is off, a missing topic is no problem.
        own_topics = [headers.get_topic_name(conf.source)] if conf.enabled else []
        topics_by_group[None] = [*own_topics, headers.get_dead_letter_topic_name(conf.source)]
    consumed_topics = [headers.get_topic_name(source) for source in registry.list_sources()]
    if consumed_topics and conf.consumer_group and (conf.consumer_brokers or conf.brokers):
        topics_by_group[conf.consumer_group] = consumed_topics
        for extension in status_extensions.values():
            topics_by_group[extension.get_consumer_group()] = consumed_topics
    return topics_by_group


def _get_broker_state(brokers: list[BrokerStatus]) -> str:
    states = [broker.state for broker in brokers]
    if not states:
        return "not in use"
    return UNREACHABLE if UNREACHABLE in states else states[0]


def _check_database(alias: str) -> _DatabaseStatus:
    status = _DatabaseStatus({}, [])
    executor = MigrationExecutor(connections[alias])
    leaf_nodes = executor.loader.graph.leaf_nodes()
    if executor.migration_plan([node for node in leaf_nodes if node[0].startswith("midaz_")]):
        cause = f"A migration of this app is not applied on {alias!r}."
        status.problems.append(Problem(cause, f"Run manage.py migrate --database {alias}."))
        return status
    if not table.is_migrated(connections[alias]):
        return status

    own_backlog = backlog.measure_backlog(alias)
    status.problems.extend(backlog.find_backlog_problems(alias, own_backlog))
    unpolled_counts = _count_unpolled_events(alias)
    status.problems.extend(
        Problem(
            f"{count} events on {alias!r} belong to the source {source!r}, and no running process "
            "sends those.",
            f"Start that service or, if it was renamed, run streaming_relay --source {source}.",
        )
        for source, count in unpolled_counts.items()
    )
    rows = OutboxEvent.objects.using(alias).filter(topic=headers.get_topic_name(conf.source))
    parked = filter_by_status(rows, OutboxStatus.PARKED)
    first_parked = parked.values("event_id", "event_key", "reason", "last_error")
    status.outbox[alias] = {
        "sweeper": backlog.find_poller(alias, conf.source),
        "other_sources": unpolled_counts,
        "backlog": own_backlog.waiting_count,
        "oldest_age_seconds": own_backlog.oldest_age_seconds,
        "parked": backlog.count_parked(own_backlog),
        "parked_by_reason": own_backlog.parked_by_reason,
        "first_parked": list(first_parked[:_MAX_LISTED_PARKED]),
    }
    return status


def _count_unpolled_events(alias: str) -> dict[str, int]:
    """Count the events of each other source for which no process polls the outbox."""
    counts = {}
    for topic in list_topics(alias):
        source = topic.removeprefix(headers.get_topic_name(""))
        if source != conf.source and not backlog.find_poller(alias, source):
            other_backlog = backlog.measure_backlog(alias, source=source)
            counts[source] = other_backlog.waiting_count + backlog.count_parked(other_backlog)
    return counts


def _describe_setting(setting: Setting[Any]) -> dict[str, str]:
    try:
        value = getattr(conf, setting.attribute)
        _, origin = setting.get_raw_value()
    except ImproperlyConfigured:
        return {"value": "(invalid)", "from": "see the problems"}
    if setting.attribute in _SECRET_SETTINGS:
        text = "***" if value else ""
    elif setting.attribute == "kafka_options":
        # Only numbers and booleans are certain not to be secret.
        text = str({name: item if isinstance(item, int) else "***" for name, item in value.items()})
    elif callable(value):
        text = f"{value.__module__}.{getattr(value, '__qualname__', type(value).__name__)}"
    elif isinstance(value, tuple):
        text = ",".join(value)
    else:
        text = "" if value is None else str(value)
    return {"value": text, "from": origin}
