"""The metadata that a consumer commits with each offset, for the next owner and for status."""

import msgspec

# What a broker reports for a topic that has no id, as one from before Kafka 2.8 does.
_ZERO_TOPIC_ID = "A" * 22


class OffsetMetadata(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stored as JSON under these field names. Times are in seconds since 1970."""

    # A topic that is deleted and created again has a new id, and its offsets restart.
    topic_id: str = ""
    # How many events are being retried, and when the oldest of them first failed.
    retrying: int = 0
    retrying_since: float = 0
    # How and when Kafka last deleted records that the group may not have read.
    lost: str = ""
    lost_at: float = 0
    # The offset that the group had reached before `--from-time` rewound it.
    rewound_from: int = 0

    def serialize(self) -> str:
        """Return the text to commit."""
        return msgspec.json.encode(self).decode()

    @classmethod
    def parse(cls, text: str | None) -> OffsetMetadata:
        """Return the metadata in `text`, or empty metadata if another program committed it."""
        try:
            return msgspec.json.decode(text or "{}", type=cls)
        except ValueError:
            return cls()


def is_topic_recreated(previous_id: str, current_id: str) -> bool:
    """Whether two ids are those of different topics. An empty or all-zero id is unknown."""
    return previous_id != current_id and not {previous_id, current_id} & {"", _ZERO_TOPIC_ID}
