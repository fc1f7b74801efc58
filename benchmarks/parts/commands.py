"""The operators' commands, each on a small and on a large input."""

from benchmarks.parts.relay import DAY_SECONDS, Backlog
from benchmarks.report import Result


def _measure_each_command(harness, event_count):
    """Return milliseconds by command. Each leaves the next one `event_count` items to process."""
    backlog = Backlog(harness)
    backlog.fill_outbox(event_count)
    backlog.client("backlog.park_rows")
    process = harness.start_sibling(backlog.client, BENCH_HUB="1")
    process.run_command("migrate")
    times = {}

    def measure_command(command, expected_text, expected_count):
        seconds, output = process("commands.measure_command", *command.split())
        assert output.count(expected_text) == expected_count, output[-1000:]
        times[command] = seconds * 1000

    measure_command("streaming_requeue", f"Requeued {event_count}.", 1)
    assert backlog.topic.count_records() == event_count
    measure_command("streaming_tail --no-follow --json", '"partition"', event_count)
    process("commands.create_dead_letters")
    measure_command("streaming_dlq", "[open]", event_count)
    measure_command("streaming_dlq --replay all", "[replayed]", event_count)
    measure_command("streaming_dlq --purge all", "[handled]", event_count)
    process("hub.create_subscriptions", event_count, "http://127.0.0.1/")
    process("hub.add_encryption_key")
    measure_command("streaming_hub_reencrypt", f"Encrypted {2 * event_count:,} values", 1)
    process.stop_process()
    return times


def measure_commands(harness):
    small_size = harness.select_size(500, 10)
    large_size = 10 * small_size
    small_times = _measure_each_command(harness, small_size)
    for command, milliseconds in _measure_each_command(harness, large_size).items():
        baseline = (f"{small_size:,}", small_times[command])
        yield Result(f"`{command}` for {large_size:,}", " ms", milliseconds, *baseline, at_most=12)

    backlog = Backlog(harness)
    row_count = harness.select_size(300_000, 2000)
    times = []
    for size in (row_count, 0):
        backlog.fill_outbox(size, delay_seconds=DAY_SECONDS)
        times.append(backlog.start_process()("commands.measure_status", size) * 1000)
    work = f"`streaming_status` with {row_count:,} rows waiting"
    yield Result(work, " ms", times[0], "empty outbox", times[1])
    seconds, _ = backlog.start_process()(
        "commands.measure_command", "streaming_manifest", "--asyncapi"
    )
    yield Result("`streaming_manifest --asyncapi`", " ms", seconds * 1000)
