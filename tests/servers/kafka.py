"""Apache Kafka in KRaft mode, from the project's own jars: one broker, or a cluster of three."""

import base64
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import trustme
from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import (
    AclBinding,
    AclPermissionType,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)
from cryptography.hazmat.primitives import serialization

from tests.servers.base import Server, fetch_jars, find_free_port, find_program, wait_until

POM = Path(__file__).with_name("pom.xml")
PASSWORD = "$ecret-of-the-tests"
_SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
_OAUTH = (
    "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
    'unsecuredLoginStringClaim_sub="ledger";'
)
_COMMON_PROPERTIES = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAIN",
    "listener.security.protocol.map": (
        "PLAIN:PLAINTEXT,CONTROLLER:PLAINTEXT,SECURE:SASL_SSL,OAUTH:SASL_PLAINTEXT"
    ),
    "offsets.topic.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "broker.session.timeout.ms": 3000,
    "broker.heartbeat.interval.ms": 500,
    "log.cleaner.dedupe.buffer.size": 2_000_000,
}


def generate_cluster_id():
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


class KafkaAdministration:
    """Administrative operations on the broker or cluster at `self.address`."""

    default_replica_count = 1

    def create_admin_client(self):
        return AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def create_topic(self, name, partitions=1, config=None, replicas=None):
        def request_creation():
            admin = self.create_admin_client()
            replica_count = replicas or self.default_replica_count
            topic = NewTopic(name, partitions, replica_count, config=config or {})
            error = admin.create_topics([topic], request_timeout=10)[name].exception()
            # A broker that has just started may have no controller yet, or still be fenced.
            if error and error.args[0].name() not in ("INVALID_REPLICATION_FACTOR", "_TIMED_OUT"):
                raise error
            return not error

        wait_until(request_creation, 60, 0.2)
        wait_until(lambda: self.describe_partitions(name))
        time.sleep(0.2)  # The broker lists a partition a moment before it leads it.

    def describe_partitions(self, topic):
        # A request for all topics, since one that names a missing topic could create it.
        topics = self.create_admin_client().list_topics(timeout=30).topics
        return topics[topic].partitions if topic in topics else {}

    def read_topic_config(self, topic):
        admin, resource = self.create_admin_client(), ConfigResource(ResourceType.TOPIC, topic)
        entries = admin.describe_configs([resource], request_timeout=10)[resource].result()
        return {name: entry.value for name, entry in entries.items()}

    def alter_topic_config(self, topic, config):
        entries = [
            ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
            for name, value in config.items()
        ]
        admin = self.create_admin_client()
        resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=entries)
        admin.incremental_alter_configs([resource])[resource].result()
        wait_until(lambda: config.items() <= self.read_topic_config(topic).items())

    def initialize_producer_ids(self):
        """Produce one record: a new broker refuses the first idempotent producer for a moment."""
        self.create_topic("first")
        options = {"bootstrap.servers": self.address, "enable.idempotence": True, "log_level": 0}
        producer = Producer(options)
        producer.produce("first", b"")
        assert not producer.flush(30)
        return self


class KafkaNode(KafkaAdministration, Server):
    """A JVM that is both a broker and a controller."""

    user = None
    # Without the optimizing compiler, a short-lived broker uses much less CPU.
    jvm_options = ("-XX:TieredStopAtLevel=1",)

    def __init__(self, heap):
        super().__init__()
        self.heap = heap
        self.address = f"127.0.0.1:{self.port}"
        self.controller_address = f"127.0.0.1:{find_free_port()}"

    def build_java_command(self, *arguments):
        java = find_program("java", "a Java runtime, such as default-jre-headless")
        options = [f"-Xmx{self.heap}", "-XX:+UseSerialGC", *self.jvm_options]
        log_level = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
        return [java, *options, log_level, "-cp", fetch_jars("kafka", POM), *arguments]

    def write_properties(self, listeners, properties):
        properties = _COMMON_PROPERTIES | properties
        properties["log.dirs"] = self.directory / "data"
        properties["listeners"] = f"{listeners},CONTROLLER://{self.controller_address}"
        properties["advertised.listeners"] = listeners
        lines = [f"{name}={value}\n" for name, value in properties.items()]
        (self.directory / "server.properties").write_text("".join(lines))

    def format_storage(self, cluster_id, *options):
        arguments = ["format", f"--cluster-id={cluster_id}", "-c", "server.properties", *options]
        self.run_program(*self.build_java_command("kafka.tools.StorageTool", *arguments))

    def build_command(self):
        return self.build_java_command("kafka.Kafka", "server.properties")

    def is_ready(self):
        try:
            return super().is_ready() and bool(
                self.create_admin_client().list_topics(timeout=2).brokers
            )
        except KafkaException:
            return False


class Kafka(KafkaNode):
    """One broker that listens in plain text, with TLS and SCRAM, and with unsigned OAuth tokens.

    The user `ledger` may do anything. The user `limited` may do only what ACLs grant it.
    """

    def __init__(self, heap="512m"):
        super().__init__(heap)
        self.secure_address = f"127.0.0.1:{find_free_port()}"
        self.oauth_address = f"127.0.0.1:{find_free_port()}"
        self.authority = trustme.CA()

    def build_secure_settings(self, user="ledger"):
        return {
            "STREAMING_BROKERS": self.secure_address,
            "STREAMING_TLS_ENABLED": "true",
            "STREAMING_TLS_CA_CERT": base64.b64encode(self.authority.cert_pem.bytes()).decode(),
            "STREAMING_SASL_MECHANISM": "scram-sha-512",
            "STREAMING_SASL_USERNAME": user,
            "STREAMING_SASL_PASSWORD": PASSWORD,
        }

    def grant_permissions(self, prefix, *operations, resource_type=ResourceType.TOPIC):
        """Allow the user `limited` these operations on resources whose names have `prefix`."""
        pattern, allow = ResourcePatternType.PREFIXED, AclPermissionType.ALLOW
        bindings = [
            AclBinding(resource_type, prefix, pattern, "User:limited", "*", operation, allow)
            for operation in operations
        ]
        admin = self.create_admin_client()
        for future in admin.create_acls(bindings).values():
            future.result()

    def initialize_directory(self):
        certificate = self.authority.issue_cert("127.0.0.1")
        key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
        pkcs8 = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        (self.directory / "server.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())
        self.write_properties(
            f"PLAIN://{self.address},SECURE://{self.secure_address},OAUTH://{self.oauth_address}",
            {
                "node.id": 1,
                "controller.quorum.voters": f"1@{self.controller_address}",
                "ssl.keystore.type": "PEM",
                "ssl.keystore.location": self.directory / "server.pem",
                "listener.name.secure.sasl.enabled.mechanisms": "SCRAM-SHA-512",
                "listener.name.secure.scram-sha-512.sasl.jaas.config": _SCRAM,
                "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
                "listener.name.oauth.oauthbearer.sasl.jaas.config": _OAUTH,
                "listener.name.oauth.oauthbearer.connections.max.reauth.ms": 5000,
                "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
                "super.users": "User:ANONYMOUS;User:ledger",
                "auto.create.topics.enable": "false",
                "offsets.topic.replication.factor": 1,
                "transaction.state.log.replication.factor": 1,
                "transaction.state.log.min.isr": 1,
                "transaction.state.log.num.partitions": 1,
            },
        )
        users = [
            f"--add-scram=SCRAM-SHA-512=[name={name},password={PASSWORD}]"
            for name in ("ledger", "limited")
        ]
        self.format_storage(generate_cluster_id(), *users)


class ClusterBroker(KafkaNode):
    """One member of a `KafkaCluster`."""

    jvm_options = (*KafkaNode.jvm_options, "-Xss512k")

    def __init__(self, cluster, broker_id):
        super().__init__(heap="256m")
        self.cluster, self.broker_id = cluster, broker_id

    def initialize_directory(self):
        voters = [
            f"{broker_id}@{broker.controller_address}"
            for broker_id, broker in self.cluster.brokers.items()
        ]
        self.write_properties(
            f"PLAIN://{self.address}",
            {
                "node.id": self.broker_id,
                "controller.quorum.voters": ",".join(voters),
                "num.io.threads": 2,
                "num.network.threads": 1,
                "background.threads": 2,
                "metadata.max.idle.interval.ms": 0,
                "replica.lag.time.max.ms": 5000,
            },
        )
        self.format_storage(self.cluster.cluster_id)


class KafkaCluster(KafkaAdministration):
    """Three plain-text brokers, with ids 1 to 3 and Kafka's defaults for new topics.

    Each broker is also a controller, so at most one may be down at a time.
    """

    default_replica_count = 3

    def __init__(self):
        self.cluster_id = generate_cluster_id()
        self.brokers = {broker_id: ClusterBroker(self, broker_id) for broker_id in (1, 2, 3)}
        self.address = ",".join(broker.address for broker in self.brokers.values())

    def __enter__(self):
        with ExitStack() as stack:
            # No broker becomes ready before a second one has joined the controller quorum.
            with ThreadPoolExecutor(len(self.brokers)) as pool:
                list(pool.map(stack.enter_context, self.brokers.values()))
            self.wait_for_brokers()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def find_leader(self, topic, partition=0):
        """Return the id of the partition's leader, or -1 if it has none."""
        return self.describe_partitions(topic)[partition].leader

    def kill_leader(self, topic, partition=0):
        """Send SIGKILL to the partition's leader, and return its id for `start_broker`."""
        wait_until(lambda: self.find_leader(topic, partition) != -1, 60, 0.2)
        broker_id = self.find_leader(topic, partition)
        self.stop_broker(broker_id)
        return broker_id

    def stop_broker(self, broker_id):
        """Send SIGKILL to a broker."""
        self.brokers[broker_id].stop()

    def start_broker(self, broker_id):
        self.brokers[broker_id].start()
        self.wait_for_brokers()

    def restart_broker(self, broker_id):
        """Shut a broker down with SIGTERM, as a rolling restart does, and start it again."""
        process = self.brokers[broker_id].process
        process.terminate()
        process.wait(90)
        self.stop_broker(broker_id)
        self.start_broker(broker_id)

    def erase_disk(self, broker_id):
        """Kill a broker, and start it again with an empty log directory."""
        broker = self.brokers[broker_id]
        broker.stop()
        shutil.rmtree(broker.directory / "data")
        broker.format_storage(self.cluster_id)
        self.start_broker(broker_id)

    def wait_for_brokers(self):
        admin = self.create_admin_client()
        wait_until(lambda: len(admin.list_topics(timeout=30).brokers) == 3, 60, 0.2)

    def wait_until_in_sync(self, topic):
        def is_in_sync():
            partitions = self.describe_partitions(topic).values()
            return partitions and all(
                len(partition.isrs) == len(partition.replicas) for partition in partitions
            )

        wait_until(is_in_sync, 90, 0.5)
