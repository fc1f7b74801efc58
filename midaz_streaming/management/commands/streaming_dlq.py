import json
from argparse import ArgumentParser
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.consumer.dead_letter_topic import import_dead_letters, purge_dead_letters
from midaz_streaming.consumer.dead_letters import (
    FORCEABLE_STATES,
    DeadLetterResolver,
    ReplayError,
    get_dead_letters,
)
from midaz_streaming.formatting import format_count
from midaz_streaming.management.base import (
    StreamingCommand,
    require_brokers,
    require_dead_letter_topic,
)
from midaz_streaming.models import DeadLetterEvent

_ALL = "all"
_LINE_FORMAT = "{letter}  {first-failure-at}  {key} {id}  {cause-kind}: {error-message}  [{state}]"
_REQUIRED_DETAILS = ("first-failure-at", "cause-kind", "error-message", "producer-id")


class Command(StreamingCommand):
    help = "List, replay, discard or purge the events that this service dead-lettered."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_mutually_exclusive_group()
        for option, description in (
            ("--replay", "Run the handlers on these dead letters again."),
            ("--discard", "Record that these dead letters will never be replayed."),
            ("--purge", "Delete the payloads of these handled or discarded dead letters."),
        ):
            actions.add_argument(
                option,
                nargs="+",
                default=[],
                metavar="LETTER",
                help=f"{description} Name each as PARTITION:OFFSET or by its event id, or give "
                f"'{_ALL}'.",
            )
        parser.add_argument(
            "--force",
            action="store_true",
            help="With --replay, also run the letters that could overwrite a newer state.",
        )
        parser.add_argument(
            "--json", action="store_true", dest="as_json", help="Print one JSON object per line."
        )

    def handle(
        self,
        *args: Any,
        replay: list[str],
        discard: list[str],
        purge: list[str],
        force: bool,
        as_json: bool,
        **options: Any,
    ) -> None:
        if force and not replay:
            raise CommandError("--force needs --replay.")
        require_brokers()
        topic = require_dead_letter_topic()
        self._as_json, self._resolver = as_json, DeadLetterResolver("streaming_dlq")
        import_dead_letters()
        letters = _select_letters(replay or discard or purge or [_ALL])
        if not letters and not as_json:
            self.write_line(f"No dead letters in {topic}.")
        if replay:
            self._replay_letters(letters, force)
            return
        if purge:
            purge_dead_letters(letters, self._resolver)
        for letter in letters:
            if discard:
                self._resolver.discard_letter(letter)
            self._write_letter(letter, self._resolver.get_state(letter))
        unpurged_count = sum(not letter.is_purged for letter in letters)
        if purge and unpurged_count and _ALL not in purge:
            raise CommandError(
                f"{format_count(unpurged_count, 'unresolved letter')} can't be purged. Use "
                "--replay or --discard first."
            )

    def _replay_letters(self, letters: list[DeadLetterEvent], force: bool) -> None:
        failed_count = skipped_count = 0
        for letter in letters:
            try:
                is_replayed = self._resolver.replay_letter(letter, force=force)
            except ReplayError as error:
                failed_count += 1
                self._write_letter(letter, f"failed: {error}")
                continue
            state = "replayed" if is_replayed else self._resolver.get_state(letter)
            skipped_count += state in FORCEABLE_STATES
            self._write_letter(letter, state)
        if skipped_count and not self._as_json:
            self.write_line(
                f"Skipped {format_count(skipped_count, 'letter')} that could overwrite a newer "
                "state. Use --discard, or --replay with --force."
            )
        if failed_count:
            raise CommandError(f"{failed_count} could not be replayed.")

    def _write_letter(self, letter: DeadLetterEvent, state: str) -> None:
        values = {
            **dict.fromkeys(_REQUIRED_DETAILS, "-"),
            **letter.details,
            "letter": letter.position,
            "id": letter.event_id or "-",
            "key": letter.event_key or "-",
            "state": state,
            "purged": letter.is_purged,
        }
        if self._as_json:
            self.write_line(json.dumps(values))
        else:
            suffix = "  [purged]" if letter.is_purged else ""
            self.write_line(_LINE_FORMAT.format_map(values) + suffix)


def _select_letters(arguments: list[str]) -> list[DeadLetterEvent]:
    """Return the letters that `arguments` name. Raise for an unknown name, before any change."""
    names = {argument.strip(" ,") for argument in arguments} - {""}
    unknown_names = names - {_ALL}
    letters = []
    for letter in get_dead_letters():
        letter_names = {letter.position, letter.event_id, _ALL}
        if names & letter_names:
            letters.append(letter)
            unknown_names -= letter_names
    if unknown_names:
        raise CommandError(
            f"No dead letter is named {', '.join(map(ascii, sorted(unknown_names)))}."
        )
    return letters
