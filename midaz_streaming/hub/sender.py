"""Sends batches, each as a task on the dispatcher's event loop, without any database access."""

import asyncio
import threading
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic, time
from typing import NamedTuple

from midaz_streaming.hub.models import Subscription
from midaz_streaming.hub.repository import AttemptReport
from midaz_streaming.hub.scheduler import BATCH_SECONDS, POOL_SLOTS, Batch, Scheduler
from midaz_streaming.hub.sinks import Message, Result, SendContext, Sink
from midaz_streaming.hub.sinks.base import COOLDOWN_SECONDS, TIMEOUT_SECONDS
from midaz_streaming.hub.sinks.connections import Connection, ConnectionPool
from midaz_streaming.redaction import escape_unprintable

# No request starts with a subscription that was read longer ago than this.
MAX_STALENESS_SECONDS = 2
# A subscription pauses after this many consecutive failures.
_COOLDOWN_FAILURE_COUNT = 10


class _CachedSink(NamedTuple):
    sink: Sink
    read_at: float


@dataclass(slots=True)
class Outcomes:
    """What has happened to one subscription's leased deliveries, and is not stored yet."""

    reports: list[AttemptReport] = field(default_factory=list)
    unattempted_ids: list[int] = field(default_factory=list)


class Sender:
    """Runs the batches, and collects their outcomes for the dispatcher."""

    def __init__(self, scheduler: Scheduler, stop: threading.Event) -> None:
        # Each running batch, with its messages that have no result yet.
        self.batches: dict[Batch, deque[Message]] = {}
        self.outcomes: dict[int, Outcomes] = {}
        self._scheduler = scheduler
        self._stop = stop
        self._connections = ConnectionPool(2 * POOL_SLOTS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._sinks: dict[int, _CachedSink] = {}

    def update_subscriptions(
        self, requested_ids: Collection[int], sendable: Iterable[Subscription], read_at: float
    ) -> None:
        """Replace the cached subscriptions. One that was requested and is not sendable stops."""
        retained_ids = {batch.subscription_id for batch in self.batches}.difference(requested_ids)
        self._sinks = {pk: cached for pk, cached in self._sinks.items() if pk in retained_ids}
        for subscription in sendable:
            # The database does not have the pauses of these reports yet.
            outcomes = self.outcomes.get(subscription.id)
            if not outcomes or not any(_is_halting(report.result) for report in outcomes.reports):
                self._sinks[subscription.id] = _CachedSink(subscription.get_sink(), read_at)

    def start_batch(self, batch: Batch, messages: Iterable[Message]) -> None:
        """Start a task that sends `messages` in order."""
        self.batches[batch] = deque(messages)
        task = asyncio.create_task(self._run_batch(batch))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def get_outcomes(self, subscription_id: int) -> Outcomes:
        """Return the collection to which a subscription's next outcomes are added."""
        if subscription_id not in self.outcomes:
            self.outcomes[subscription_id] = Outcomes()
        return self.outcomes[subscription_id]

    async def close(self) -> None:
        """Cancel the running batches, and close the connections."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._connections.close()

    async def _run_batch(self, batch: Batch) -> None:
        subscription_id = batch.subscription_id
        try:
            while self._is_stale(subscription_id) and not self._stop.is_set():
                await asyncio.sleep(0.1)
            if sink := self._get_fresh_sink(subscription_id):
                pool_key = sink.subscription.destination, sink.subscription.client_certificate
                async with self._connections.acquire_connection(pool_key) as connection:
                    await self._send_batch(batch, sink, SendContext(batch.pool.timeout, connection))
        finally:
            self._release_messages(subscription_id, self.batches.pop(batch))
            self._scheduler.release_capacity(batch)

    async def _send_batch(self, batch: Batch, sink: Sink, context: SendContext) -> None:
        """Start requests only in the batch's first second, so that one timer covers them all."""
        # Messages stay in `pending`, which renews their leases, until they have results.
        pending = self.batches[batch]
        stats = self._scheduler.stats[batch.subscription_id]
        deadline = monotonic() + BATCH_SECONDS
        try:
            async with asyncio.timeout(BATCH_SECONDS + context.timeout):
                while True:
                    messages = _select_messages(pending, sink.max_batch_size)
                    started_at = monotonic()
                    results = await _call_sink(sink, messages, context)
                    now = monotonic()
                    self._record_results(sink.subscription, pending, results, now - started_at)
                    # After a failure, the subscription's batches end until one is left.
                    if not pending or now > deadline or stats.available_concurrency < 0:
                        return
                    fresh_sink = self._get_fresh_sink(batch.subscription_id)
                    if fresh_sink is None:
                        return
                    sink = fresh_sink
        except TimeoutError:
            context.connection.shut_down_socket()
            duration = monotonic() - started_at
            results = [_build_timeout_result(context.timeout)] * len(messages)
            self._record_results(sink.subscription, pending, results, duration)
            stats.latency = duration

    def _record_results(
        self,
        subscription: Subscription,
        pending: deque[Message],
        results: Sequence[Result],
        duration: float,
    ) -> None:
        """Report the results of the first messages in `pending`, and remove those."""
        stats = self._scheduler.stats[subscription.id]
        stats.latency = duration / len(results)
        reports = self.get_outcomes(subscription.id).reports
        started_at = time() - duration
        failed_keys = []
        for result in results:
            message = pending.popleft()
            if not result.text.isprintable():  # PostgreSQL would refuse NUL on every step.
                result = result._replace(text=escape_unprintable(result.text))
            if result.delivered:
                stats.consecutive_failures = 0
            else:
                failed_keys.append(message.ordering_key)
                if not result.final:
                    stats.consecutive_failures += 1
                    if stats.consecutive_failures % _COOLDOWN_FAILURE_COUNT == 0:
                        delay = max(result.retry_after, COOLDOWN_SECONDS)
                        result = result._replace(retry_after=delay)
                    if _is_halting(result):
                        self._sinks.pop(subscription.id, None)
            number = message.attempts + 1
            reports.append(
                AttemptReport(subscription, message.id, number, started_at, duration, result)
            )
        for key in filter(None, failed_keys):
            successors = [message for message in pending if message.ordering_key == key]
            for message in successors:
                pending.remove(message)
            self._release_messages(subscription.id, successors)

    def _release_messages(self, subscription_id: int, messages: Collection[Message]) -> None:
        if messages:
            unattempted_ids = self.get_outcomes(subscription_id).unattempted_ids
            unattempted_ids.extend(message.id for message in messages)

    def _is_stale(self, subscription_id: int) -> bool:
        cached = self._sinks.get(subscription_id)
        return cached is not None and monotonic() - cached.read_at >= MAX_STALENESS_SECONDS

    def _get_fresh_sink(self, subscription_id: int) -> Sink | None:
        cached = self._sinks.get(subscription_id)
        if cached is None or self._stop.is_set() or self._is_stale(subscription_id):
            return None
        return cached.sink


def _is_halting(result: Result) -> bool:
    return result.retry_after > 0 or result.gone


def _select_messages(pending: deque[Message], max_count: int) -> list[Message]:
    """Return a prefix of `pending` with distinct ordering keys, since a request has no order."""
    if max_count == 1:
        return [pending[0]]
    selected: dict[int, Message] = {}
    for message in pending:
        key = message.ordering_key or message.id
        if key in selected or len(selected) == max_count:
            break
        selected[key] = message
    return list(selected.values())


def _build_timeout_result(timeout: float) -> Result:
    return Result(f"No answer within {timeout} seconds")


async def _call_sink(sink: Sink, messages: list[Message], context: SendContext) -> list[Result]:
    """Return between one and `len(messages)` results, whatever the sink does."""
    try:
        results = await sink.send_messages(messages, context)
        if 0 < len(results) <= len(messages):
            return results
        text = f"The sink returned {len(results)} results for {len(messages)} messages"
    except Exception as error:  # Its message could quote a credential.
        text = f"The hub could not send it ({type(error).__name__})"
    return [Result(text)] * len(messages)


def send_immediately(requests: Sequence[tuple[Subscription, Message]]) -> list[Result]:
    """Send messages concurrently, outside a running hub, and wait for their results."""

    async def send_message(subscription: Subscription, message: Message) -> Result:
        context = SendContext(TIMEOUT_SECONDS, Connection())
        try:
            async with asyncio.timeout(context.timeout):
                [result] = await _call_sink(subscription.get_sink(), [message], context)
        except TimeoutError:
            result = _build_timeout_result(context.timeout)
        finally:
            await context.connection.close()
        return result

    async def send_all() -> list[Result]:
        return await asyncio.gather(*(send_message(*request) for request in requests))

    return asyncio.run(send_all())
