"""Digests of payloads, which the event log stores in place of them.

A digest has a checksum for each key, so that the digests of two mappings can be compared on the
keys that both have. The formats are stored, so they must not change.
"""

from collections.abc import Collection, Mapping
from itertools import batched
from struct import Struct
from zlib import crc32

import msgspec

# The compared values of one operation, in the order of OPERATION_KEYS. No value is "".
type OperationValues = tuple[str, ...]

TRANSACTION_KEYS = ("amount", "assetCode")
OPERATION_KEYS = ("id", "type", "amount.value", "assetCode", "accountId", "accountAlias")
TRANSACTION_PATHS = (*TRANSACTION_KEYS, *(f"operations.{key}" for key in OPERATION_KEYS))

_CELL = Struct(">HI")
_pack_checksums = Struct(f">{len(TRANSACTION_PATHS)}I").pack
_TRANSACTION_DIGEST = Struct(f">BI{2 * len(TRANSACTION_PATHS)}s")
_NO_OPERATIONS = [()] * len(OPERATION_KEYS)


# Projections of the payload: msgspec skips every other key without building its value.
class _Amount(msgspec.Struct, gc=False, frozen=True):
    value: str | None = None


class _Operation(msgspec.Struct, gc=False, rename="camel"):
    id: str = ""
    type: str = ""
    amount: _Amount = _Amount()
    asset_code: str = ""
    account_id: str = ""
    account_alias: str = ""


class _Transaction(msgspec.Struct, gc=False, rename="camel"):
    amount: str | None = None
    asset_code: str = ""
    operations: list[_Operation] = []


_decode_transaction = msgspec.json.Decoder(_Transaction).decode
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class TransactionDigester:
    """Digests the amount, the asset and the operations of a transaction.

    The 21 bytes are a bit mask of the mapped paths, a CRC-32 of all values, and 16 bits of each
    path's own CRC-32, which are compared only if the masks differ.

    Args:
        mapped_paths: The `TRANSACTION_PATHS` that have a source in the mapping.
    """

    def __init__(self, mapped_paths: Collection[str]) -> None:
        self._mask = sum(
            1 << index for index, path in enumerate(TRANSACTION_PATHS) if path in mapped_paths
        )

    def digest_body(self, body: bytes) -> bytes:
        """Return the digest of a payload, or `b""` if a hook has given it another schema."""
        try:
            payload = _decode_transaction(body)
        except msgspec.MsgspecError, UnicodeError, RecursionError:
            return b""
        operations: list[OperationValues] = [
            (
                operation.id,
                operation.type,
                operation.amount.value or "",
                operation.asset_code,
                operation.account_id,
                operation.account_alias,
            )
            for operation in payload.operations
        ]
        return self.digest_values(payload.amount or "", payload.asset_code, operations)

    def digest_values(self, amount: str, asset: str, operations: list[OperationValues]) -> bytes:
        """Return the digest of serialized values. The order of `operations` has no effect."""
        operations.sort()
        ids, types, amounts, assets, accounts, aliases = (
            zip(*operations, strict=True) if operations else _NO_OPERATIONS
        )
        # This runs for every delivered event, and a loop over the columns takes twice as long.
        join = "\x1f".join
        checksums = _pack_checksums(
            crc32(amount.encode()),
            crc32(asset.encode()),
            crc32(join(ids).encode()),
            crc32(join(types).encode()),
            crc32(join(amounts).encode()),
            crc32(join(assets).encode()),
            crc32(join(accounts).encode()),
            crc32(join(aliases).encode()),
        )
        return _TRANSACTION_DIGEST.pack(self._mask, crc32(checksums), checksums[::2])

    def has_same_keys(self, digest: bytes, other_digest: bytes) -> bool:
        """Return whether two digests were computed under the same mapping."""
        return digest[0] == other_digest[0]

    def has_changed(self, digest: bytes, other_digest: bytes) -> bool:
        """Return whether a path that both digests have mapped has different values."""
        if self.has_same_keys(digest, other_digest):
            return digest != other_digest
        mask, _, checksums = _TRANSACTION_DIGEST.unpack(digest)
        other_mask, _, other_checksums = _TRANSACTION_DIGEST.unpack(other_digest)
        pairs = zip(
            batched(checksums, 2, strict=True),
            batched(other_checksums, 2, strict=True),
            strict=True,
        )
        return any(
            checksum != other_checksum and (mask & other_mask) >> index & 1
            for index, (checksum, other_checksum) in enumerate(pairs)
        )


class EntityDigester:
    """Digests the JSON text of each top-level key of a payload.

    Each key has a cell of 6 bytes: a fingerprint of its description, and the CRC-32 of its value.

    Args:
        descriptions: For each key, a text that changes when the key's mapping does.
        compared_keys: The keys whose values `has_changed` compares.
        has_optional_keys: Whether an absent key is a value. Otherwise its absence means that the
            payload is from a mapping without that key, and it gets no cell.
    """

    def __init__(
        self,
        descriptions: Mapping[str, str],
        compared_keys: Collection[str],
        *,
        has_optional_keys: bool,
    ) -> None:
        self._has_optional_keys = has_optional_keys
        self._fingerprints: dict[str, int] = {}
        for key, description in sorted(descriptions.items()):
            fingerprint = crc32(f"{key} {description}".encode()) & 0xFFFF
            while fingerprint in self._fingerprints.values():
                fingerprint = (fingerprint + 1) & 0xFFFF
            self._fingerprints[key] = fingerprint
        self._compared_fingerprints = {
            fingerprint for key, fingerprint in self._fingerprints.items() if key in compared_keys
        }

    def digest_body(self, body: bytes) -> bytes:
        """Return the digest of a payload, or `b""` if it is not a JSON object."""
        try:
            values = _decode_object(body)
        except msgspec.MsgspecError, UnicodeError, RecursionError:
            return b""
        return b"".join(
            [
                _CELL.pack(fingerprint, crc32(values.get(key, b"")))
                for key, fingerprint in self._fingerprints.items()
                if self._has_optional_keys or key in values
            ]
        )

    def has_same_keys(self, digest: bytes, other_digest: bytes) -> bool:
        """Return whether two digests were computed under the same mapping."""
        return _parse_cells(digest).keys() == _parse_cells(other_digest).keys()

    def has_changed(self, digest: bytes, other_digest: bytes) -> bool:
        """Return whether a compared key that both digests have has different values."""
        cells, other_cells = _parse_cells(digest), _parse_cells(other_digest)
        shared = self._compared_fingerprints & cells.keys() & other_cells.keys()
        return any(cells[fingerprint] != other_cells[fingerprint] for fingerprint in shared)


def _parse_cells(digest: bytes) -> dict[int, int]:
    return dict(_CELL.iter_unpack(digest))
