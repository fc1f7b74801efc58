import argparse
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.harness import BenchmarkKafka, Harness, warm_up_broker
from benchmarks.parts import (
    commands,
    consuming,
    debezium,
    hub,
    latency,
    publishing,
    recovery,
    relay,
    tracking,
)
from tests.servers import MissingProgramError, PostgreSQL

PARTS = {
    "write": publishing.measure_writes,
    "small": publishing.measure_small_model_writes,
    "network": publishing.measure_writes_with_network_latency,
    "defaults": publishing.measure_default_paths,
    "autocommit": publishing.measure_autocommit_writes,
    "tenants": publishing.measure_tenant_writes,
    "bulk": publishing.measure_bulk_writes,
    "watch": publishing.measure_watched_writes,
    "off": publishing.measure_unpublished_writes,
    "track": tracking.measure_entity_writes,
    "related": tracking.measure_related_changes,
    "debezium": debezium.measure_drain_against_debezium,
    "drain": relay.measure_drain,
    "latency": latency.measure_latency,
    "idle": relay.measure_idle_processes,
    "scale": relay.measure_scaling,
    "audit": recovery.measure_audit,
    "snapshot": recovery.measure_snapshot_and_backfill,
    "timeline": recovery.measure_timeline,
    "commands": commands.measure_commands,
    "consume": consuming.measure_consumers,
    "hub": hub.measure_hub,
    "wide": publishing.measure_other_writes,
    "databases": publishing.measure_other_databases,
    "startup": publishing.measure_startup,
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument(
        "parts",
        nargs="*",
        choices=list(PARTS),
        metavar="PART",
        help=f"Default: all of {', '.join(PARTS)}.",
    )
    parser.add_argument("--quick", action="store_true", help="Use tiny sizes, as a smoke test.")
    files = parser.add_mutually_exclusive_group()
    files.add_argument(
        "--save", type=Path, metavar="FILE", help="Merge the results into this JSON file."
    )
    files.add_argument(
        "--show", type=Path, metavar="FILE", help="Print saved results, without their targets."
    )
    return parser.parse_args()


def run_part(name, postgresql, kafka, quick):
    """Return the results of one part, or an empty list if one of its assertions fails."""
    started_at = time.monotonic()
    results = []
    try:
        with Harness(postgresql, kafka, quick) as harness:
            for result in PARTS[name](harness):
                print(result.format_row(with_target=True), flush=True)
                results.append(result)
    except Exception:
        traceback.print_exc()
        return []
    finally:
        if not quick:
            os.sync()  # Otherwise the next part's commits would wait for this part's files.
        print(f"{name} took {time.monotonic() - started_at:.0f} s", file=sys.stderr)
    return results


def run_parts(names, options):
    """Run the parts on one PostgreSQL server and one broker. Return the names that failed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    print(report.format_header(with_target=True), flush=True)
    failed_names = []
    with PostgreSQL() as postgresql, BenchmarkKafka(heap="1g") as kafka:
        if not options.quick:
            warm_up_broker(kafka)
        for name in names:
            results = run_part(name, postgresql, kafka, options.quick)
            if not results:
                failed_names.append(name)
            if options.save:
                report.save_results(options.save, name, results)
    return failed_names


def show_results(names, path):
    saved_results = report.load_results(path)
    print(report.format_header(with_target=False))
    for name in names:
        for result in saved_results.get(name, []):
            print(result.format_row(with_target=False))


def main():
    options = parse_arguments()
    names = options.parts or list(PARTS)
    if options.show:
        show_results(names, options.show)
        return
    try:
        failed_names = run_parts(names, options)
    except MissingProgramError as error:
        sys.exit(str(error))
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}")


main()
