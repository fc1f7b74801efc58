import asyncio
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from django.db import router

from midaz_streaming.consumer.runner import ConsumerRunner
from midaz_streaming.hub.catch_up import CatchUpWorker
from midaz_streaming.hub.dispatcher import Dispatcher
from midaz_streaming.hub.matching import Matcher, build_consumer_group
from midaz_streaming.hub.models import Delivery
from midaz_streaming.management.base import StreamingCommand, require_consumer


class Command(StreamingCommand):
    help = "Deliver events from Kafka to their tenants' subscriptions. Several may run at once."

    def add_arguments(self, parser: ArgumentParser) -> None:
        self.add_idle_exit(parser)
        self.add_health_port(parser)

    def handle(
        self, *args: Any, idle_exit: float | None, health_port: int | None, **options: Any
    ) -> None:
        using = router.db_for_write(Delivery)
        dispatcher = Dispatcher(using, self.stop)
        matcher = Matcher(using, dispatcher.notify_subscriptions)
        group = build_consumer_group(matcher)
        sources = require_consumer(group.registry)
        catch_up_worker = CatchUpWorker(using, sources, self.stop)
        runner = ConsumerRunner(group.registry, group.name, sources, self.stop, using)

        self.stop_on_signals()
        self.tune_garbage_collector()
        self.serve_health(health_port, lambda: runner.is_healthy() and dispatcher.is_healthy())
        self.write_line(f"Delivering {', '.join(sources)} to subscriptions, as {group.name}.")
        with ThreadPoolExecutor(2) as executor:
            futures = [
                executor.submit(asyncio.run, dispatcher.run()),
                executor.submit(catch_up_worker.run),
            ]
            for future in futures:
                future.add_done_callback(lambda _: self.stop.set())
            try:
                runner.run(idle_exit, dispatcher.is_idle)
            finally:
                self.stop.set()
            for future in futures:
                future.result()
        self.write_line(
            f"Read {runner.handled_count}, of which {matcher.tenantless_count} had no tenant; "
            f"delivered {dispatcher.delivered_count}."
        )
