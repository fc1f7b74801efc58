"""Ends a run with `streaming_audit`, and compares its findings with the checker's."""

import json

from tests.chaos import checker

REPAIR_VIOLATIONS = ("overlooked by the audit", "found after its repair", "wrong after its repair")
_MODELS = ("ledger.Transaction", "ledger.Holder", "ledger.Account", "chaos.Invoice")


def run_audit(deployment, *arguments, **env):
    """Return the kind of each finding, including Unknown, by row id."""
    process = deployment.processes.start_command(
        "streaming_audit", "--json", "--ids", 1_000_000, *arguments, **env
    )
    process.wait(300)
    report, _ = json.JSONDecoder().raw_decode(process.output[process.output.index("{\n") :])
    assert process.returncode == (not report["clean"]), process.output
    assert not any(report["left_out"].values()), report["left_out"]
    return {row["id"]: kind for kind, rows in report["ids"].items() for row in rows}


def find_wrong_rows(deployment):
    with deployment.connect_to_ledger() as ledger:
        return checker.find_wrong_rows(ledger, deployment.read_all_records())


def find_erased_subjects(deployment, records):
    """Return the subjects whose last event has left no trace that an audit could find.

    Kafka has deleted its record, and the log has no entry or that of a restored draft's payload.
    """
    with deployment.connect_to_ledger() as ledger:
        rows = ledger.execute("SELECT event_id::text FROM midaz_streaming_eventlogentry")
        logged_ids = {event_id for (event_id,) in rows}
    changed_ids = {
        copies[0].id
        for copies in checker.group_by_event_id(records)
        if len(set(map(checker.extract_payload, copies))) > 1
    }
    erased_ids = {record.id for record in deployment.deleted_records} - (logged_ids - changed_ids)
    last_records = checker.find_last_records(records)
    return {subject for subject, record in last_records.items() if record.id in erased_ids}


def check_audit(deployment):
    """A restore leaves events of changes that it undid. The audit must find those, and no more."""
    wrong_ids = find_wrong_rows(deployment)
    # An undone event can also precede a correct one, when writers made the change again.
    restored_ids = checker.find_restored_subjects(deployment.read_timelines())
    exclusions = json.dumps(dict.fromkeys(_MODELS, sorted(restored_ids)))
    other_findings = run_audit(deployment, STREAMING_AUDIT_EXCLUDE=exclusions)
    records = deployment.read_all_records()
    untraceable_ids = wrong_ids & restored_ids & find_erased_subjects(deployment, records)
    reported_ids = wrong_ids & run_audit(deployment).keys()
    overlooked_ids = wrong_ids - reported_ids - untraceable_ids
    for row_id in [*list(other_findings)[:10], *list(overlooked_ids)[:10]]:
        events = checker.describe_subject(records, row_id)
        print("The audit disagrees:", other_findings.get(row_id, "overlooked"), row_id, events)
    statistics = {
        "rows that differ from their events after a restore": len(wrong_ids),
        "of them found by the audit": len(reported_ids),
        "not found, with events that Kafka has deleted": len(untraceable_ids - reported_ids),
    }
    return statistics, {
        "overlooked by the audit": len(overlooked_ids),
        "other findings of the audit": len(other_findings),
    }


def check_repair(deployment):
    """Add raw SQL writes to the events that the faults have lost, and then repair everything."""
    transaction_count = deployment.transaction_count + 200
    writers = [deployment.start_writer("write_until_done", transaction_count) for _ in range(2)]
    writers.append(deployment.start_writer("write_by_sql", 400))
    for writer in writers:
        writer.wait_for_exit(seconds=300)
    wrong_ids = find_wrong_rows(deployment)
    findings = run_audit(deployment, "--repair", "--confirm-deletions", "--tenant", 0)
    reported_ids = {row_id for row_id, kind in findings.items() if kind != "unknown"}
    counts = (
        len(wrong_ids - reported_ids),
        len(run_audit(deployment)),
        len(find_wrong_rows(deployment)),
    )
    statistics = {"rows with a wrong last event": len(wrong_ids)}
    return statistics, dict(zip(REPAIR_VIOLATIONS, counts, strict=True))
