"""Compares the topic with the commits that triggers recorded, and the consumers with both."""

from bisect import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

# The transactions' trigger is deferred, so it sees the operations that the commit holds. A
# transaction that is written in autocommit gets its operations later, so they are read at the end.
HISTORY_SQL = """
CREATE TABLE chaos_transaction_history (
    position bigserial, at timestamptz, id uuid, parent uuid, before text, after text,
    amount numeric, operations text[]
);
CREATE FUNCTION chaos_list_operations(uuid) RETURNS text[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT id::text FROM ledger_operation WHERE transaction_id = $1)
$$;
CREATE FUNCTION chaos_record_transaction() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO chaos_transaction_history VALUES (
        DEFAULT, clock_timestamp(), NEW.id, NEW.parent_transaction_id, OLD.status, NEW.status,
        NEW.amount, CASE WHEN NEW.route <> 'autocommit' THEN chaos_list_operations(NEW.id) END
    );
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER chaos_history AFTER INSERT OR UPDATE ON ledger_transaction
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION chaos_record_transaction();

-- For entities: the one published column that writers change, or NULL for a row that is absent or
-- archived. No writer changes a row twice in one commit.
CREATE TABLE chaos_entity_history (
    position bigserial, at timestamptz, id uuid, before text, after text
);
CREATE FUNCTION chaos_get_value(stored jsonb, name text) RETURNS text LANGUAGE sql AS $$
    SELECT stored ->> name WHERE stored ->> 'archived' IS DISTINCT FROM 'true'
$$;
CREATE FUNCTION chaos_record_entity() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO chaos_entity_history VALUES (
        DEFAULT, clock_timestamp(), COALESCE(NEW.id, OLD.id),
        chaos_get_value(to_jsonb(OLD), TG_ARGV[0]), chaos_get_value(to_jsonb(NEW), TG_ARGV[0])
    );
    RETURN NULL;
END $$;
CREATE TRIGGER chaos_history AFTER INSERT OR UPDATE OR DELETE ON ledger_holder
    FOR EACH ROW EXECUTE FUNCTION chaos_record_entity('crm_id');
CREATE TRIGGER chaos_history AFTER INSERT OR UPDATE OR DELETE ON ledger_account
    FOR EACH ROW EXECUTE FUNCTION chaos_record_entity('name');
CREATE TRIGGER chaos_history AFTER INSERT OR UPDATE OR DELETE ON chaos_invoice
    FOR EACH ROW EXECUTE FUNCTION chaos_record_entity('name');
"""
HANDLED_SQL = "CREATE TABLE chaos_handled (position bigserial, id text)"
ENTITY_EVENT_NAMES = ("created", "updated", "deleted")
VIOLATION_NAMES = ("lost", "invented", "doubled", "incomplete", "out of order")


class Timeline(NamedTuple):
    """The ledger as it was before a restore, or at the end of the run."""

    ended_at: datetime
    transaction_changes: list
    movements: dict  # By operation id: the account and the signed amount.
    entity_changes: list | tuple = ()


class TransactionPayload(NamedTuple):
    status: str
    amount: Decimal
    operation_ids: frozenset


class Change(NamedTuple):
    """A committed change that must give an event."""

    event_name: str
    subject: str
    position: int
    committed_at: datetime
    payload: object


@dataclass
class ExpectedEvent:
    position: int
    is_stored: bool = False  # A change that a restore undid may be published, but need not be.
    # There are several only if a restore kept a transaction and undid some of its operations.
    payloads: set = field(default_factory=set)


def read_timeline(ledger):
    transaction_changes = ledger.execute(
        "SELECT position, at, id::text, parent, before, after, amount, "
        "COALESCE(operations, chaos_list_operations(id)) FROM chaos_transaction_history "
        "ORDER BY position"
    ).fetchall()
    operations = ledger.execute(
        "SELECT id::text, account_alias, CASE type WHEN 'DEBIT' THEN -amount ELSE amount END "
        "FROM ledger_operation WHERE type IN ('DEBIT', 'CREDIT')"
    )
    movements = {operation_id: (account, amount) for operation_id, account, amount in operations}
    entity_changes = ledger.execute(
        "SELECT position, at, id::text, before, after FROM chaos_entity_history ORDER BY position"
    ).fetchall()
    return Timeline(datetime.now(UTC), transaction_changes, movements, entity_changes)


def iter_changes(timeline):
    for row in timeline.transaction_changes:
        position, committed_at, subject, parent, before, after, amount, operation_ids = row
        if before is None:
            event_names = {"APPROVED": "reverted" if parent else "posted"}
        else:
            event_names = {"APPROVED": "committed", "CANCELED": "canceled"}
        if after != before and after in event_names:
            payload = TransactionPayload(after, amount, frozenset(operation_ids))
            yield Change(event_names[after], subject, position, committed_at, payload)
    for position, committed_at, subject, before, after in timeline.entity_changes:
        if after == before:
            continue
        if before is None:
            event_name = "created"
        elif after is None:
            event_name = "deleted"
        else:
            event_name = "updated"
        yield Change(event_name, subject, position, committed_at, after)


def count_restores_before(timelines, moment):
    return bisect([timeline.ended_at for timeline in timelines[:-1]], moment)


def build_expected_events(timelines):
    """Map (event name, subject, count of earlier restores) to its events, in commit order."""
    events = defaultdict(dict)
    for timeline in timelines:
        for change in iter_changes(timeline):
            epoch = count_restores_before(timelines, change.committed_at)
            events_by_position = events[change.event_name, change.subject, epoch]
            event = events_by_position.setdefault(change.position, ExpectedEvent(change.position))
            event.is_stored = timeline is timelines[-1]
            event.payloads.add(change.payload)
    return {key: list(by_position.values()) for key, by_position in events.items()}


def find_restored_subjects(timelines):
    """Return the subjects of which a restore undid a change or an operation."""
    return {
        subject
        for (_, subject, _), events in build_expected_events(timelines).items()
        if any(not event.is_stored or len(event.payloads) > 1 for event in events)
    }


def group_by_event_id(records):
    """Return the copies of each event, in the order in which each id first arrived."""
    copies_by_id = defaultdict(list)
    for record in records:
        copies_by_id[record.id].append(record)
    return list(copies_by_id.values())


def list_first_arrivals(records):
    return [copies[0] for copies in group_by_event_id(records)]


def is_transaction(record):
    return record.headers["ce-eventtype"] not in ENTITY_EVENT_NAMES


def is_repair(record):
    return "ce-repaired" in record.headers


def get_subject(record):
    return record.headers["ce-subject"]


def get_ordering_key(record):
    return record.data.get("parentTransactionId", get_subject(record))


def get_write_time(record):
    """Return `ce-time`, corrected by the clock offset that a skewed writer put in `metadata`."""
    clock_offset = record.data.get("metadata", {}).get("clockOffset", 0)
    return datetime.fromisoformat(record.headers["ce-time"]) - timedelta(seconds=clock_offset)


def extract_payload(record):
    """Return the part of the payload that the triggers record."""
    data = record.data
    if is_transaction(record):
        operation_ids = frozenset(operation["id"] for operation in data["operations"])
        return TransactionPayload(data["status"]["code"], Decimal(data["amount"]), operation_ids)
    if record.headers["ce-eventtype"] == "deleted":
        return None
    return data.get("externalId", data.get("name"))


def describe_subject(records, subject):
    """Return one line for each record of `subject`, to explain a violation."""
    names = "ce-eventtype", "ce-id", "ce-time", "ce-sequence", "ce-repaired"
    return "".join(
        f"\n  {record.partition}:{record.offset} {[record.headers.get(name) for name in names]}"
        for record in records
        if get_subject(record) == subject
    )


def check_events(timelines, records):
    """Return the statistics and the violations, each by name."""
    expected_events = build_expected_events(timelines)
    restored_subjects = find_restored_subjects(timelines)
    violations = dict.fromkeys(VIOLATION_NAMES, 0)
    arrival_counts = Counter()
    latest_positions = Counter()
    events = group_by_event_id(records)

    def report_violation(name, *details):
        violations[name] += 1
        if violations[name] <= 5:
            print(f"{name.capitalize()}:", *details)

    for copies in events:
        first = copies[0]
        if is_repair(first):
            # No event is lost here, so a repair under a new id is right only after a restore.
            if get_subject(first) not in restored_subjects:
                history = describe_subject(records, get_subject(first))
                report_violation("invented", "by a repair", *first.summary, history)
            continue
        key = *first.summary, count_restores_before(timelines, get_write_time(first))
        arrival_counts[key] += 1
        if arrival_counts[key] > len(expected_events.get(key, ())):
            report_violation("doubled" if key in expected_events else "invented", *key)
            continue
        expected = expected_events[key][arrival_counts[key] - 1]
        if not set(map(extract_payload, copies)) <= expected.payloads:
            report_violation("incomplete", *key)
        # One id with two bodies is two events. Only a repair rebuilds a body from the row.
        originals = [record for record in copies if not is_repair(record)]
        if len({record.value for record in originals}) > len(set(map(extract_payload, originals))):
            report_violation("doubled", "with two bodies", *key)
        if expected.is_stored:
            ordering_key = get_ordering_key(first)
            if expected.position < latest_positions[ordering_key]:
                report_violation("out of order", *key)
            latest_positions[ordering_key] = max(expected.position, latest_positions[ordering_key])

    for key, expected_for_key in expected_events.items():
        for expected in expected_for_key[arrival_counts[key] :]:
            if expected.is_stored:
                report_violation("lost", *key)

    stored_counts = Counter(
        event.is_stored for events_for_key in expected_events.values() for event in events_for_key
    )
    statistics = {
        "events": stored_counts[True],
        "of them about entities": sum(
            before != after for *_, before, after in timelines[-1].entity_changes
        ),
        "more that a restore undid": stored_counts[False],
        "duplicates under the same id": len(records) - len(events),
    }
    return statistics, violations


def find_last_records(records):
    """Return each subject's last event: by `ce-sequence` if all have one, and else by arrival.

    An event that a restore undid can arrive late. `check_events` checks the order of the others.
    """
    events = list_first_arrivals(records)
    if all("ce-sequence" in record.headers for record in events):
        events.sort(key=lambda record: record.headers["ce-sequence"])
    return {get_subject(record): record for record in events}


def find_wrong_rows(ledger, records):
    """Return the ids of the rows whose last event differs from what is stored now."""
    stored_payloads = {}
    for row_id, status, amount, operation_ids in ledger.execute(
        "SELECT id::text, status, amount, chaos_list_operations(id) FROM ledger_transaction "
        "WHERE status <> 'PENDING'"
    ):
        stored_payloads[row_id] = TransactionPayload(status, amount, frozenset(operation_ids))
    stored_payloads |= ledger.execute(
        "SELECT id::text, crm_id FROM ledger_holder WHERE NOT archived "
        "UNION ALL SELECT id::text, name FROM ledger_account "
        "UNION ALL SELECT id::text, name FROM chaos_invoice"
    )
    last_records = find_last_records(records)
    published_payloads = {key: extract_payload(record) for key, record in last_records.items()}
    wrong_ids = {
        row_id
        for row_id in {*stored_payloads, *published_payloads}
        if stored_payloads.get(row_id) != published_payloads.get(row_id)
    }
    # An account can be created with a holder and, in a timeline that is undone, without one.
    for row_id, holder_id in ledger.execute("SELECT id::text, holder_id::text FROM ledger_account"):
        if (
            row_id in last_records
            and last_records[row_id].data.get("holderId", holder_id) != holder_id
        ):
            wrong_ids.add(row_id)
    return wrong_ids


def count_wrong_balances(timelines, records, totals):
    """Count the accounts for which a consumer's total differs from the ledger's.

    A consumer can't know of a restore, so an undone operation counts if it was published.
    """
    published_ids = set()
    for record in filter(is_transaction, list_first_arrivals(records)):
        published_ids |= extract_payload(record).operation_ids
    movements = dict(timelines[-1].movements)
    for timeline in timelines[:-1]:
        for operation_id in published_ids.intersection(timeline.movements):
            movements[operation_id] = timeline.movements[operation_id]
    differences = Counter(dict(totals))
    for account, amount in movements.values():
        differences[account] -= amount
    return sum(difference != 0 for difference in differences.values())


def find_split_keys(records, restored_subjects):
    """Return the ordering keys on several partitions whose log entries a restore has undone."""
    partitions, restored_keys = defaultdict(set), set()
    for record in filter(is_transaction, list_first_arrivals(records)):
        partitions[get_ordering_key(record)].add(record.partition)
        if get_subject(record) in restored_subjects:
            restored_keys.add(get_ordering_key(record))
    return {key for key in restored_keys if len(partitions[key]) > 1}


def count_mishandled_keys(records, handled_ids, ignored_subjects=frozenset(), split_keys=()):
    """Count the ordering keys whose events were not handled once each, in the topic's order.

    The topic gives no order to the events of `split_keys`.
    """
    transactions = list(filter(is_transaction, list_first_arrivals(records)))
    ordering_keys = {record.id: get_ordering_key(record) for record in transactions}
    ignored_ids = {record.id for record in transactions if get_subject(record) in ignored_subjects}

    def group_by_ordering_key(event_ids):
        groups = defaultdict(list)
        for event_id in event_ids:
            if event_id not in ignored_ids:
                groups[ordering_keys.get(event_id)].append(event_id)
        for key in split_keys:
            groups[key].sort()
        return groups

    expected, actual = group_by_ordering_key(ordering_keys), group_by_ordering_key(handled_ids)
    wrong_keys = [key for key in {*expected, *actual} if expected[key] != actual[key]]
    for key in wrong_keys[:5]:
        print("Mishandled:", key, expected[key], actual[key], describe_subject(records, key))
    return len(wrong_keys)
