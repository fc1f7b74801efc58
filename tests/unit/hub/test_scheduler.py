from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from midaz_streaming.hub import scheduler
from midaz_streaming.hub.scheduler import Backlog, QueueEntry, Scheduler, plan_batches


@given(st.randoms(use_true_random=True), st.integers(1, 700), st.sampled_from([100, 2_000_000]))
def test_scheduler_respects_limits_and_order_and_sends_everything(
    random, subscription_count, max_size
):
    ids = count()

    def build_run():
        length = random.choice([1, 1, 1, 3])
        return [QueueEntry(0, next(ids), random.randint(1, max_size)) for _ in range(length)]

    queues = {
        subscription_id: [build_run() for _ in range(random.choice([1, 1, 2, 5]))]
        for subscription_id in range(subscription_count)
    }
    all_ids = list(range(next(ids)))
    state = Scheduler()
    state.enqueue_subscriptions(queues)
    running, sent_ids = [], []
    while (allocations := state.allocate_capacity()) or running:
        backlogs = {}
        for allocation in allocations:
            runs = queues[allocation.subscription_id][: allocation.delivery_count]
            backlogs[allocation.subscription_id] = Backlog(runs, len(runs))
        plan = plan_batches(allocations, backlogs)
        state.reserve_capacity(plan)
        for batch in plan.batches:
            stats = state.stats[batch.subscription_id]
            assert not (batch.pool is state.overflow_pool and stats.is_slow)
            assert stats.batch_count <= scheduler.MAX_CONCURRENCY
            remaining_runs = []
            for run in queues[batch.subscription_id]:
                run_ids = [entry.id for entry in run]
                taken_ids = [pk for pk in batch.delivery_ids if pk in run_ids]
                assert taken_ids == run_ids[: len(taken_ids)]
                remaining_runs.append(run[len(taken_ids) :])
            queues[batch.subscription_id] = [run for run in remaining_runs if run]
            running.append(batch)
        for pool in (state.default_pool, state.overflow_pool):
            sizes = [batch.byte_count for batch in running if batch.pool is pool]
            assert len(sizes) <= scheduler.POOL_SLOTS
            assert sum(sizes) <= scheduler.POOL_BYTES + max_size
        random.shuffle(running)
        for _ in range(random.randint(0, len(running))):
            batch = running.pop()
            state.release_capacity(batch)
            state.stats[batch.subscription_id].latency = random.choice([0.001, 0.5, 15])
            sent_ids += batch.delivery_ids
    assert sorted(sent_ids) == all_ids
