"""Settings of one contender's process."""

import os

import environ

CONTENDER, BROKERS, SOURCE = (
    os.environ[f"BENCH_{name}"] for name in ("CONTENDER", "BROKERS", "SOURCE")
)
TOPIC = f"lerian.streaming.{SOURCE}"
PRODUCER_OPTIONS = {
    "bootstrap.servers": BROKERS,
    "acks": "all",
    "enable.idempotence": True,
    "compression.type": "lz4",
}

SECRET_KEY = "benchmark"
ALLOWED_HOSTS = ["*"]
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": environ.Env.db_url_config(os.environ["DATABASE_URL"])}
INSTALLED_APPS = ["testproject.ledger", "benchmarks.apps.inbox"]

if DATABASES["default"]["ENGINE"].endswith("mysql"):
    import pymysql

    pymysql.install_as_MySQLdb()
if "BENCH_PERSISTENT_CONNECTIONS" in os.environ:
    DATABASES["default"]["CONN_MAX_AGE"] = None

if CONTENDER in ("ours", "relations", "disabled"):
    INSTALLED_APPS += ["midaz_streaming"]
    ROOT_URLCONF = "midaz_streaming.urls"
    STREAMING_ENABLED = CONTENDER in ("ours", "relations")
    STREAMING_BROKERS, STREAMING_CLOUDEVENTS_SOURCE = BROKERS, SOURCE
    STREAMING_TRANSACTION_MODEL = "ledger.Transaction"
if "BENCH_HUB" in os.environ:
    INSTALLED_APPS += ["midaz_streaming.hub"]
    STREAMING_HUB_ALLOW_PRIVATE_SINKS = True
    STREAMING_HUB_ENCRYPTION_KEYS = ["YmVuY2htYXJrLWtleS1vZi1taWRhei1zdHJlYW1pbmc="]
if "BENCH_SMALL_MODELS" in os.environ:
    INSTALLED_APPS += ["benchmarks.apps.small"]
if CONTENDER == "relations":
    STREAMING_TRANSACTION_FIELDS = {"route": "parent_transaction__route"}
    STREAMING_OPERATION_FIELDS = {"assetCode": "transaction__asset_code"}
if CONTENDER.startswith("reliable-outbox"):
    INSTALLED_APPS += ["reliable_outbox"]
    destination = {
        "BACKEND": "reliable_outbox.destinations.kafka.KafkaDestination",
        "OPTIONS": {"topic": TOPIC, "config": PRODUCER_OPTIONS | {"linger.ms": 0}},
    }
    RELIABLE_OUTBOX = {"BATCH_SIZE": 500, "DESTINATIONS": {"default": destination}}
if CONTENDER.startswith("jaiminho"):
    INSTALLED_APPS += ["jaiminho"]
    if DATABASES["default"]["ENGINE"].endswith("mysql"):
        MIGRATION_MODULES = {"jaiminho": None}  # On MySQL they omit AUTO_INCREMENT from its key.
    JAIMINHO_CONFIG = {
        "PUBLISH_STRATEGY": "keep-order",
        "DELETE_AFTER_SEND": True,
        "SIGN_EVENTS": False,
        "VERIFY_EVENTS_SIGNATURE": False,
    }
if CONTENDER in ("auditlog", "simple-history"):
    INSTALLED_APPS += ["django.contrib.auth", "django.contrib.contenttypes"]
    INSTALLED_APPS += [CONTENDER.replace("-", "_"), "benchmarks.apps.histories"]
if CONTENDER == "django-kafka":
    INSTALLED_APPS += ["django_kafka"]
    DJANGO_KAFKA = {"GLOBAL_CONFIG": {"bootstrap.servers": BROKERS}}
if "BENCH_TENANTS" in os.environ:
    TENANT_APPS = ["testproject.ledger"]
    SHARED_APPS = ["django_tenants", "django.contrib.contenttypes", "benchmarks.apps.schemas"]
    SHARED_APPS += [app for app in INSTALLED_APPS if app not in TENANT_APPS]
    INSTALLED_APPS = SHARED_APPS + TENANT_APPS
    TENANT_MODEL, TENANT_DOMAIN_MODEL = "schemas.Tenant", "schemas.Domain"
    DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
    DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
