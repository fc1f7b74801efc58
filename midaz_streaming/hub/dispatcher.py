"""Moves deliveries from the database to their endpoints, and the results back."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from django.db import Error, connections, reset_queries

from midaz_streaming import telemetry
from midaz_streaming.hub import endpoint_state
from midaz_streaming.hub.models import Subscription
from midaz_streaming.hub.repository import PRUNE_BATCH_SIZE, DeliveryRepository
from midaz_streaming.hub.scheduler import (
    POOL_SLOTS,
    Allocation,
    ClaimPlan,
    Scheduler,
    plan_batches,
)
from midaz_streaming.hub.sender import Outcomes, Sender
from midaz_streaming.hub.sinks import Message
from midaz_streaming.logs import ErrorLog
from midaz_streaming.redaction import describe_error

VERIFY_INTERVAL_SECONDS = 5
_STEP_INTERVAL_SECONDS = 0.02
_POLL_INTERVAL_SECONDS = 0.5
_RENEW_INTERVAL_SECONDS = 3
_PRUNE_INTERVAL_SECONDS = 60
_STALL_TIMEOUT_SECONDS = 120


class _Claim(NamedTuple):
    subscriptions: list[Subscription]
    plan: ClaimPlan
    messages: dict[int, Message]


class Dispatcher:
    """Runs on an event loop, and uses one thread for the database."""

    def __init__(self, using: str, stop: threading.Event) -> None:
        self.delivered_count = 0
        self._using = using
        self._stop = stop
        self._repository = DeliveryRepository(using)
        self._scheduler = Scheduler()
        self._sender = Sender(self._scheduler, stop)
        self._database_thread = ThreadPoolExecutor(1)
        self._notified_ids: deque[int] = deque()
        self._undecryptable_ids: set[int] = set()
        self._errors = ErrorLog()
        self._poll_at = self._renew_at = self._prune_at = 0.0
        self._active_at = self._stepped_at = monotonic()

    def notify_subscriptions(self, subscription_ids: Iterable[int]) -> None:
        """Report, from any thread, that these subscriptions have new deliveries."""
        self._notified_ids.extend(subscription_ids)

    def is_healthy(self) -> bool:
        """Return whether the loop is running. A database outage does not make it unhealthy."""
        return monotonic() - self._stepped_at < _STALL_TIMEOUT_SECONDS

    def is_idle(self, seconds: float) -> bool:
        """Return whether nothing was delivered for `seconds`, and only retries are left."""
        if monotonic() - self._active_at <= seconds:
            return False
        try:
            has_work = self._repository.has_unattempted_work(list(self._undecryptable_ids))
        except Error:
            connections.close_all()
            return False
        if has_work:
            self._active_at = monotonic()
        return not has_work

    async def run(self) -> None:
        """Send until `stop` is set and the running requests have ended."""
        # A DNS lookup or a call to AWS blocks a thread, and must not delay the other batches.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * POOL_SLOTS))
        verifier = asyncio.create_task(self._run_verifier())
        with self._database_thread:
            try:
                while not self._stop.is_set() or self._sender.batches:
                    succeeded = await self._run_step()
                    await asyncio.sleep(_STEP_INTERVAL_SECONDS if succeeded else 0.5)
                await self._run_step()
            finally:
                verifier.cancel()
                await self._sender.close()
                await self._call_database(connections.close_all)

    async def _run_step(self) -> bool:
        """Store outcomes and start new batches. Return whether the database worked."""
        self._stepped_at = monotonic()
        while self._notified_ids:
            self._scheduler.enqueue_subscriptions([self._notified_ids.popleft()])
        try:
            await self._flush_outcomes()
            is_poll_due = monotonic() >= self._poll_at
            if is_poll_due:
                await self._poll_database()
            if not self._stop.is_set():
                await self._start_batches(refresh_running=is_poll_due)
        except Error as error:
            self._errors.log_error_once("The hub waits for the database: %s", describe_error(error))
            with suppress(Error):
                await self._call_database(connections.close_all)
            return False
        return True

    async def _flush_outcomes(self) -> None:
        renewals = defaultdict[int, list[int]](list)
        if monotonic() >= self._renew_at:
            for batch, messages in self._sender.batches.items():
                renewals[batch.subscription_id] += [message.id for message in messages]
        outcomes, self._sender.outcomes = self._sender.outcomes, {}
        if not outcomes and not renewals:
            return
        busy_ids = outcomes.keys() | renewals.keys()
        try:
            busy_ids, ready_ids = await self._call_database(
                self._store_outcomes, outcomes, renewals
            )
        finally:
            for subscription_id in busy_ids & outcomes.keys():  # These wait for the next step.
                unstored = outcomes.pop(subscription_id)
                retained = self._sender.get_outcomes(subscription_id)
                retained.reports[:0] = unstored.reports
                retained.unattempted_ids += unstored.unattempted_ids
        if renewals and busy_ids.isdisjoint(renewals):
            self._renew_at = monotonic() + _RENEW_INTERVAL_SECONDS
        self._scheduler.enqueue_subscriptions(ready_ids)
        self._count_attempts(outcomes.values())

    def _store_outcomes(
        self, outcomes: Mapping[int, Outcomes], renewals: Mapping[int, list[int]]
    ) -> tuple[set[int], set[int]]:
        """Return the subscriptions that were locked by others, and those with new due work."""
        repository = self._repository
        subscription_ids = outcomes.keys() | renewals.keys()
        with repository.open_transaction():
            locked_ids = repository.try_locks(subscription_ids)
            stored = {pk: outcomes[pk] for pk in locked_ids & outcomes.keys()}
            reports = [report for outcome in stored.values() for report in outcome.reports]
            # First, so that `unverified_since` is no later than any delivery's `finished_at`.
            endpoint_state.update_subscriptions(self._using, reports)
            ready_ids = repository.store_attempts(reports)
            repository.release_leases(
                [pk for outcome in stored.values() for pk in outcome.unattempted_ids]
            )
            repository.renew_leases([pk for owner in locked_ids for pk in renewals.get(owner, ())])
            # The outcomes of a deleted subscription are dropped.
            existing = Subscription.objects.using(self._using).values_list("id", flat=True)
            unlocked_ids = subscription_ids - locked_ids
            busy_ids = set(existing.filter(id__in=unlocked_ids)) if unlocked_ids else set()
        ready_ids.update(pk for pk, outcome in stored.items() if outcome.unattempted_ids)
        return busy_ids, ready_ids

    def _count_attempts(self, outcomes: Collection[Outcomes]) -> None:
        results = [report.result.delivered for outcome in outcomes for report in outcome.reports]
        delivered_count = results.count(True)
        for outcome, count in (("delivered", delivered_count), ("failed", results.count(False))):
            if count:
                telemetry.increment_counter(
                    "streaming_hub_deliveries_total", count, outcome=outcome
                )
        if delivered_count:
            self.delivered_count += delivered_count
            self._active_at = monotonic()

    async def _poll_database(self) -> None:
        """Find the work that has no notification: retries, replays and other hubs' inserts."""
        subscription_ids = await self._call_database(self._repository.list_subscriptions_with_work)
        self._scheduler.enqueue_subscriptions(subscription_ids)
        self._poll_at = monotonic() + _POLL_INTERVAL_SECONDS
        await self._call_database(reset_queries)
        if monotonic() >= self._prune_at:
            pruned_count = await self._call_database(self._repository.prune_deliveries)
            if pruned_count < PRUNE_BATCH_SIZE:
                self._prune_at = monotonic() + _PRUNE_INTERVAL_SECONDS

    async def _start_batches(self, *, refresh_running: bool) -> None:
        allocations = self._scheduler.allocate_capacity()
        requested_ids = {allocation.subscription_id for allocation in allocations}
        if refresh_running:
            requested_ids.update(batch.subscription_id for batch in self._sender.batches)
        if not requested_ids:
            return
        read_at = monotonic()
        claim = await self._call_database(self._claim_batches, allocations, requested_ids)
        self._sender.update_subscriptions(requested_ids, claim.subscriptions, read_at)
        self._scheduler.reserve_capacity(claim.plan)
        for batch in claim.plan.batches:
            self._sender.start_batch(batch, [claim.messages[pk] for pk in batch.delivery_ids])

    def _claim_batches(self, allocations: Sequence[Allocation], requested_ids: set[int]) -> _Claim:
        repository = self._repository
        limits = {
            allocation.subscription_id: allocation.delivery_count for allocation in allocations
        }
        with repository.open_transaction():
            locked_ids = repository.try_locks(limits)
            subscriptions = self._read_decrypted(requested_ids)
            sendable_ids = {subscription.id for subscription in subscriptions}
            backlogs = repository.read_backlogs(
                {pk: limits[pk] for pk in locked_ids & sendable_ids}
            )
            plan = plan_batches(allocations, backlogs)
            delivery_ids = [pk for batch in plan.batches for pk in batch.delivery_ids]
            messages = repository.lease_deliveries(delivery_ids)
        for busy_id in (sendable_ids & limits.keys()) - locked_ids:
            plan.has_more[busy_id] = True
        return _Claim(subscriptions, plan, messages)

    def _read_decrypted(self, subscription_ids: set[int]) -> list[Subscription]:
        subscriptions = []
        for subscription in self._repository.read_sendable(subscription_ids):
            if subscription.is_decrypted:
                subscriptions.append(subscription)
            else:
                self._undecryptable_ids.add(subscription.id)
                self._errors.log_error_once(
                    "Deliveries wait, because no key in STREAMING_HUB_ENCRYPTION_KEYS decrypts "
                    "their subscription. Run streaming_status."
                )
        return subscriptions

    async def _run_verifier(self) -> None:
        while True:
            with suppress(Error):  # `_run_step()` reports it.
                unverified_ids = await self._call_database(
                    endpoint_state.list_unverified_ids, self._using
                )
                if unverified_ids:
                    await asyncio.to_thread(self._verify_deliveries, unverified_ids)
            await asyncio.sleep(VERIFY_INTERVAL_SECONDS)

    def _verify_deliveries(self, subscription_ids: list[int]) -> None:
        for subscription_id in subscription_ids:
            if self._stop.is_set():
                break
            try:
                endpoint_state.verify_deliveries(self._using, subscription_id)
            except Exception as error:  # It stays unverified, and is checked again.
                self._errors.log_error_once(
                    "The endpoint of subscription %d could not be verified: %s",
                    subscription_id,
                    type(error).__name__,
                )
        connections.close_all()

    async def _call_database[*Arguments, T](
        self, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._database_thread, function, *arguments)
