"""Times contenders in short alternating turns, so that machine noise affects them equally."""

from collections import defaultdict
from statistics import median

from benchmarks.harness import call_concurrently
from benchmarks.report import Result

PEERS = ("reliable-outbox", "jaiminho")
PEERS_FROM_MEMORY = tuple(f"{peer} from memory" for peer in PEERS)
HISTORY_LIBRARIES = ("auditlog", "simple-history")
NON_PUBLISHERS = ("none", "disabled", *HISTORY_LIBRARIES)
MICROSECONDS = 1e6
SINGLE_WRITE = {"write_count": 1, "turn_count": 1, "round_count": 1}


def rotate_order(contenders, turn):
    """Return the order for `turn`, so that each contender goes first equally often."""
    first_index = turn % len(contenders)
    return contenders[first_index:] + contenders[:first_index]


def warm_up_contenders(harness, contenders, write="transactions.prepare_post"):
    """Open connections and fill caches."""
    call_concurrently(contenders, "timing.measure_with_delivery", write, harness.select_size(60, 2))
    return contenders


def start_warm_contenders(harness, names, create_database=None, **env):
    return warm_up_contenders(harness, harness.start_contenders(names, create_database, **env))


def run_rounds(
    harness,
    contenders,
    write,
    *write_arguments,
    write_count=25,
    turn_count=3,
    round_count=5,
    events_per_write=1,
    include_delivery=False,
):
    """Return, by contender name, the microseconds of one write in each round.

    A round is `turn_count` turns of `write_count` writes, and its figure is the median write. With
    `include_delivery` the figure is the mean, and includes the delivery after each turn.
    """
    if harness.quick:
        write_count, turn_count, round_count = min(write_count, 3), 1, 2
    initial_counts = {contender: contender.topic.count_records() for contender in contenders}
    figures = defaultdict(list)
    arguments = (write, write_count, *write_arguments)
    for round_index in range(round_count):
        write_seconds = defaultdict(list)
        delivery_seconds = defaultdict(float)
        for turn in range(turn_count):
            for contender in rotate_order(contenders, round_index * turn_count + turn):
                if contender.name.startswith(PEERS) and not include_delivery:
                    write_seconds[contender] += contender("timing.measure_writes", *arguments)
                    continue
                # Also deliver when it is not counted, so that no work overlaps the next turn.
                writes, delivery = contender("timing.measure_with_delivery", *arguments)
                write_seconds[contender] += writes
                delivery_seconds[contender] += delivery
        for contender, writes in write_seconds.items():
            if include_delivery:
                seconds = (sum(writes) + delivery_seconds[contender]) / len(writes)
            else:
                seconds = median(writes)
            figures[contender.name].append(seconds * MICROSECONDS)

    publishers = [contender for contender in contenders if contender.name not in NON_PUBLISHERS]
    call_concurrently(publishers, "timing.measure_delivery")
    expected_count = write_count * turn_count * round_count * events_per_write
    for contender in publishers:
        record_count = contender.topic.count_records() - initial_counts[contender]
        assert record_count == expected_count, (
            f"{contender.name}: {record_count} of {expected_count} events arrived"
        )
    return dict(figures)


def compute_added_times(times, name, divisor=1):
    """Return what the contender `name` adds to the same round's write with no app."""
    pairs = zip(times[name], times["none"], strict=True)
    return [(with_app - without_app) / divisor for with_app, without_app in pairs]


def compare_added_times(work, times, baselines, divisor=1, ours="ours", **target):
    """Return the result for our added time against that of the fastest of `baselines`."""
    baseline = min(baselines, key=lambda name: median(times[name]))
    our_times = compute_added_times(times, ours, divisor)
    baseline_times = compute_added_times(times, baseline, divisor)
    return Result(work, " µs", our_times, baseline, baseline_times, **target)
