"""librdkafka's mock cluster, for errors that Apache Kafka can't be configured to return."""

import ctypes
from pathlib import Path

import confluent_kafka

# Kafka's API keys.
PRODUCE, INIT_PRODUCER_ID = 0, 22
_ERROR_COUNT = 10_000


def load_librdkafka():
    [path] = Path(confluent_kafka.__file__).parent.parent.glob("confluent_kafka.libs/librdkafka*")
    library = ctypes.CDLL(path)
    library.rd_kafka_conf_new.restype = ctypes.c_void_p
    library.rd_kafka_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return library


class MockKafka:
    """One mock broker on loopback, at `address`."""

    def __enter__(self):
        library = self._library = load_librdkafka()
        options = ctypes.c_void_p(library.rd_kafka_conf_new())
        library.rd_kafka_conf_set(options, b"log_level", b"0", None, 0)
        self._client = ctypes.c_void_p(library.rd_kafka_new(0, options, None, 0))
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self._client, 1))
        self.address = library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        return self

    def __exit__(self, *_):
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._client)

    def create_topic(self, name):
        assert self._library.rd_kafka_mock_topic_create(self._cluster, name.encode(), 1, 1) == 0

    def fail_requests(self, api_key, error_code):
        """Answer requests of type `api_key` with `error_code`, until `clear_errors`."""
        errors = (ctypes.c_int * _ERROR_COUNT)(*[error_code] * _ERROR_COUNT)
        self._library.rd_kafka_mock_push_request_errors_array(
            self._cluster, ctypes.c_int16(api_key), ctypes.c_size_t(_ERROR_COUNT), errors
        )

    def clear_errors(self, api_key):
        self._library.rd_kafka_mock_clear_request_errors(self._cluster, ctypes.c_int16(api_key))
