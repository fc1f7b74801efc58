"""Measures the outbox, and explains why its events have not been sent."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from time import monotonic
from typing import Any

from django.db import Error, connections

from midaz_streaming import telemetry
from midaz_streaming.backends import uses_outbox
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.models import OutboxEvent, ParkReason
from midaz_streaming.ops import databases, problems
from midaz_streaming.ops.problems import Problem
from midaz_streaming.ops.threads import run_in_thread
from midaz_streaming.outbox import lease
from midaz_streaming.outbox.delivery_errors import get_delivery_error
from midaz_streaming.outbox.poller import POLLER_LEASE_PREFIX
from midaz_streaming.outbox.repository import (
    RESERVATION_SECONDS,
    Backlog,
    OutboxRepository,
    filter_overdue,
)

LATE_SECONDS = 60
# Pages, probes and gauges count at most this many rows.
BACKLOG_COUNT_LIMIT = 100_000
_GAUGE_CACHE_SECONDS = 1
_GAUGE_TIMEOUT_SECONDS = 5


def measure_backlog(
    using: str, limit: int | None = None, source: str = "", schema: str = ""
) -> Backlog:
    """Count the events of `source`, by default this service's. With `schema`, only one tenant's."""
    repository = OutboxRepository(using, headers.get_topic_name(source or conf.source))
    return repository.measure_backlog(limit, schema)


def measure_all_backlogs(limit: int | None = None, source: str = "") -> dict[str, Backlog]:
    """Return the backlog of each database that has an outbox, by alias."""
    aliases = databases.list_outbox_databases()
    return {alias: measure_backlog(alias, limit, source) for alias in aliases}


def count_parked(backlog: Backlog) -> int:
    """Return the number of parked events in `backlog`."""
    return sum(backlog.parked_by_reason.values())


def find_poller(using: str, source: str) -> str | None:
    """Return the name of the process that polls the outbox for `source`, if there is one."""
    return lease.list_lease_holders(connections[using]).get(POLLER_LEASE_PREFIX + source)


def diagnose_delivery(using: str) -> Problem | None:
    """Return why this service's deliverable events are not being sent, or None if they are."""
    topic = headers.get_topic_name(conf.source)
    if failure := get_delivery_error(using, topic):
        return problems.diagnose_errors([failure.message])
    rows = OutboxEvent.objects.using(using).filter(topic=topic)
    if filter_overdue(rows, LATE_SECONDS - RESERVATION_SECONDS).exists():
        return problems.SLOW_SENDER if find_poller(using, conf.source) else problems.NO_SENDER
    return None


def find_backlog_problems(using: str, backlog: Backlog) -> list[Problem]:
    """Return a problem for each park reason in `backlog`, and one if its events can't be sent."""
    backlog_problems = [
        Problem(
            f"{count} parked on {using!r}: {ParkReason(reason).label}.",
            f"{problems.PARK_REMEDIES[reason]} Then run streaming_requeue --reason {reason}.",
        )
        for reason, count in backlog.parked_by_reason.items()
    ]
    if backlog.waiting_count and (delivery_problem := diagnose_delivery(using)):
        backlog_problems.append(delivery_problem)
    elif backlog.oldest_age_seconds > LATE_SECONDS:
        backlog_problems.append(
            Problem(
                f"An event on {using!r} has waited for {backlog.oldest_age_seconds:.0f} seconds.",
                "Requeue or discard the parked event that it waits behind, or end the request or "
                "task that wrote it.",
            )
        )
    return backlog_problems


def build_health_report() -> dict[str, Any]:
    """Return the body of the health view. It reads the outbox, and never contacts the broker."""
    backlogs, health_problems = {}, []
    try:
        backlogs = measure_all_backlogs(BACKLOG_COUNT_LIMIT)
        for alias, backlog in backlogs.items():
            health_problems += find_backlog_problems(alias, backlog)
    except Error:
        if conf.enabled and uses_outbox():
            return {"status": "database unavailable"}
    report: dict[str, Any] = {
        "status": "needs attention" if health_problems else "ok",
        "backlog": sum(backlog.waiting_count for backlog in backlogs.values()),
        "oldestAgeSeconds": max(
            (backlog.oldest_age_seconds for backlog in backlogs.values()), default=0
        ),
        "parked": sum(map(count_parked, backlogs.values())),
    }
    if health_problems:
        report["problems"] = [
            {"problem": problem.cause, "remedy": problem.remedy} for problem in health_problems
        ]
    return report


class _BacklogGauges:
    """Shares one measurement among the gauges of a collection."""

    def __init__(self) -> None:
        self._measurement: Future[dict[str, Backlog]] | None = None
        self._measured_at = float("-inf")

    def read_values(self, get_value: Callable[[Backlog], float]) -> dict[str, float]:
        if not conf.enabled:
            return {}
        if monotonic() - self._measured_at > _GAUGE_CACHE_SECONDS:
            self._measure()
        measurement = self._measurement
        if measurement is None or not measurement.done() or measurement.exception():
            return {}
        backlogs = measurement.result()
        return {alias: get_value(backlog) for alias, backlog in backlogs.items()}

    def _measure(self) -> None:
        # On another thread: the collector's may be async, or be inside a request's transaction.
        with suppress(RuntimeError):  # No thread can start during interpreter shutdown.
            if self._measurement is None or self._measurement.done():
                self._measurement = run_in_thread(
                    partial(measure_all_backlogs, BACKLOG_COUNT_LIMIT)
                )
            wait([self._measurement], _GAUGE_TIMEOUT_SECONDS)
        self._measured_at = monotonic()


@cache
def export_gauges() -> None:
    """Register the outbox's gauges, once for each process."""
    gauges = _BacklogGauges()
    getters: dict[str, Callable[[Backlog], float]] = {
        "streaming_outbox_backlog": attrgetter("waiting_count"),
        "streaming_outbox_oldest_age_seconds": attrgetter("oldest_age_seconds"),
        "streaming_outbox_parked": count_parked,
    }
    for name, get_value in getters.items():
        telemetry.register_gauge(name, partial(gauges.read_values, get_value))
