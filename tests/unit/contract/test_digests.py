"""The digests that the event log stores."""

import json

from hypothesis import given
from hypothesis import strategies as st

from midaz_streaming.contract.digests import TRANSACTION_PATHS, EntityDigester, TransactionDigester

DIGESTER = TransactionDigester(TRANSACTION_PATHS)


def encode_transaction(amounts, alias="@a", **keys):
    operations = [
        {"id": operation_id, "amount": {"value": str(amount)}, "accountAlias": alias}
        for operation_id, amount in amounts
    ]
    return json.dumps({"amount": "5", "operations": operations} | keys).encode()


@given(st.lists(st.integers(), min_size=1, max_size=5), st.randoms())
def test_transaction_digest_depends_on_amounts_but_not_on_order_or_description(amounts, random):
    pairs = [(str(index), amount) for index, amount in enumerate(amounts)]
    digest = DIGESTER.digest_body(encode_transaction(pairs))
    random.shuffle(pairs)
    assert DIGESTER.digest_body(encode_transaction(pairs, description="other")) == digest
    pairs[0] = pairs[0][0], pairs[0][1] + 1
    assert DIGESTER.has_changed(digest, DIGESTER.digest_body(encode_transaction(pairs)))


def test_transaction_digests_of_two_mappings_are_compared_on_shared_paths():
    earlier_digester = TransactionDigester(set(TRANSACTION_PATHS) - {"operations.accountAlias"})
    earlier = earlier_digester.digest_body(encode_transaction([("1", 5)], alias=""))
    current = DIGESTER.digest_body(encode_transaction([("1", 5)]))
    assert not DIGESTER.has_same_keys(earlier, current)
    assert not DIGESTER.has_changed(earlier, current)
    assert DIGESTER.has_changed(earlier, DIGESTER.digest_body(encode_transaction([("1", 6)])))


def test_entity_digests_are_compared_on_shared_compared_keys():
    def create_digester(**descriptions):
        return EntityDigester(descriptions, {"a", "b", "c"}, has_optional_keys=False)

    earlier = create_digester(a="", b="int", time="").digest_body(b'{"a":1,"b":2,"time":1}')
    digester = create_digester(a="", b="text", c="", time="")
    current = digester.digest_body(b'{"a":1,"b":"2","c":3,"time":2}')
    assert not digester.has_same_keys(earlier, current)
    assert not digester.has_changed(earlier, current)
    assert digester.has_changed(earlier, digester.digest_body(b'{"a":2,"b":"2","c":3,"time":1}'))


def test_stored_formats_are_stable():
    entity_digester = EntityDigester({"a": "int"}, {"a"}, has_optional_keys=False)
    assert entity_digester.digest_body(b'{"a":1}').hex() == "057d83dcefb7"
    assert (
        DIGESTER.digest_body(encode_transaction([("1", 5)])).hex()
        == "ffdbe33109842b000083ef0000842b000000008b0c"
    )


def test_payload_of_another_schema_has_no_digest():
    entity_digester = EntityDigester({"a": ""}, {"a"}, has_optional_keys=True)
    assert entity_digester.digest_body(b"\xff") == DIGESTER.digest_body(b'{"amount":5}') == b""
