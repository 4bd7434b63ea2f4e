"""This module holds the ingest stage, which turns recordings into a LeRobot v3 data set."""

import json
import shlex
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from embodia.datasets.card import Card
from embodia.datasets.convert import draft
from embodia.datasets.convert.ledger import IngestTask, Ledger, finished_source, list_tasks
from embodia.datasets.convert.sources import Recordings, open_source
from embodia.errors import InputError, Unreachable
from embodia.platform.config import settings
from embodia.platform.config.inputs import differences
from embodia.platform.storage import Source
from embodia.platform.storage.files import is_remote, location
from embodia.platform.storage.output import claim, locked, writing
from embodia.stages.ingest import cards, describing, listing
from embodia.stages.ingest.summary import summarise
from embodia.stages.ingest.updating import Update
from embodia.stages.protocol import StageResult


class NeedsCard(InputError):
    """The recordings do not say what their streams mean, and no card was given."""


@dataclass
class Ingest:
    """This stage converts the episodes of a source. `overrides` holds keys of the card."""

    source: str | Path
    card: str | None = None
    task: str | None = None
    fps: float | None = None
    limit: int | None = None
    strict: bool = False
    append: bool = False
    workers: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        return cards.request(self.resolved_card)

    def check(self) -> None:
        self.inputs()
        assert self.episodes  # listing them refuses a source that has none

    def run(self, out: str | Path) -> StageResult:
        out = location(out)
        self.check_output(out)
        with writing(out):
            try:
                with self._hold(out):
                    return self._update(out)
            except NeedsCard:
                raise draft.ask_for_card(self.recordings, _draft_path(out), self.fps) from None

    def check_output(self, out: Path) -> None:
        """Refuse an output folder that would write into the recordings."""
        if self._source.holds(out):
            raise InputError(
                f"{out} lies inside the source, which is never written. Choose a folder outside it."
            )

    @cached_property
    def recordings(self) -> Recordings:
        """The source, opened with its reader and its card."""
        return open_source(self._source, self.card, self._card_keys, self.task, self.limit)

    @cached_property
    def episodes(self) -> list[IngestTask]:
        """The source's episodes, up to `limit`."""
        return list_tasks(self.recordings, self.limit)

    @property
    def resolved_card(self) -> Card:
        """The card that was given or worked out from the files, with the overrides."""
        if self.recordings.card is None:
            raise NeedsCard(f"{self._source} does not say which streams are the action and the state.")
        return self.recordings.card

    def repeat_on(self, out: Path) -> Update | None:
        """Return this command's update of a data set that it made, or None if it asks for another card."""
        ledger = Ledger.read(out)
        stored = cards.stored_card(out)
        if stored and cards.are_same(self._card_for(stored, ledger, is_repeat=True), stored):
            return self._update_with(stored, ledger, out)
        return None

    def distance_from(self, card: Card) -> int:
        """Count the keys in which a card differs from the one that this command would use in a new folder."""
        return 0 if self._fresh_error else len(differences(cards.request(card), self.inputs()))

    def review(self, out: Path, remedy: str) -> list[str]:
        """Mend and check a data set that this stage has finished, without converting, and return the notes.

        `remedy` says how the user makes the data set anew.
        """
        with writing(out), locked(out):
            update = self.repeat_on(out)
            if update is None:
                return []
            update.check_tables()
            update.check_videos()
            self._compare(update, remedy)
        return [*update.notes, update.failure] if update.failure else update.notes

    def _compare(self, update: Update, remedy: str) -> None:
        """Have an update note what an earlier release stored otherwise than this command would today."""
        if self._fresh_error:
            update.compare(
                update.card, f"put right what stops a new ingest ({self._fresh_error}), and {remedy}"
            )
        else:
            update.compare(self.resolved_card, remedy)

    @cached_property
    def _source(self) -> Source:
        return finished_source(self.source)

    @property
    def _card_keys(self) -> Mapping[str, Any]:
        return {**self.overrides, "fps": self.fps} if self.fps else self.overrides

    @cached_property
    def _fresh_error(self) -> InputError | None:
        """The error with which this command would end in a new folder, for want of a card."""
        try:
            self.inputs()
        except Unreachable:
            raise
        except InputError as error:
            return error
        return None

    def _hold(self, out: Path) -> AbstractContextManager[object]:
        """Lock the folder. If it is not bound to a card yet, check the source first and bind it."""
        if cards.stored_card(out):
            return locked(out)
        self.check()
        return claim(out, "ingest", self.inputs())

    def _update(self, out: Path) -> StageResult:
        describing.finish_pending(out)
        ledger = Ledger.read(out)
        self._refuse_other_work(ledger, out)
        stored = cards.stored_card(out) or self.resolved_card
        is_repeat = str(self._source) in ledger.sources
        card = self._card_for(stored, ledger, is_repeat)
        is_new_card = not cards.are_same(card, stored)
        update = self._update_with(stored if is_new_card else card, ledger, out)
        if is_new_card:
            _refuse_card(card, update, is_repeat)

        update.check_tables()
        update.convert(self.strict)
        update.check_videos()
        if is_new_card:
            update.describe(card)
        if update.failure:
            raise InputError(update.failure)
        if ledger.inherited:
            self._compare(update, f"make a new one: {self._commands_anew(out)}")
        summary = summarise(out)
        if not (self.limit and self._source.remote):  # finding them would list the whole source
            summary["notes"] += update.recordings.problems()
        summary["notes"] += update.notes
        return StageResult(out, not update.has_written, summary)

    def _update_with(self, card: Card, ledger: Ledger, out: Path) -> Update:
        """Return the update that reads the source with a card of the data set."""
        if self._fresh_error:
            labels = self.overrides.get("droid_labels", card.droid_labels)
            recordings = listing.open_with(
                self._source, card.model_copy(update={"droid_labels": labels}), self.task
            )
        else:  # the labels' address is stored without its secrets
            labelled = card.model_copy(update={"droid_labels": self.resolved_card.droid_labels})
            recordings = replace(self.recordings, card=labelled)
        tasks = listing.tasks_within(recordings, self.limit, ledger) if ledger.sources else self.episodes
        return Update(out, recordings, tasks, self.workers)

    def _card_for(self, stored: Card, ledger: Ledger, is_repeat: bool) -> Card:
        """Return the card that this command asks for, in a folder that is bound to `stored`.

        A command that names no card asks for the stored one, which may be better than the files' usual card,
        or be what an earlier release took for that.
        """
        if self._fresh_error:
            if ledger.card_is_inherited and is_repeat and not self.card:
                return stored.overridden(self._card_keys)
            raise self._fresh_error
        fresh = self.resolved_card
        if self.card or cards.are_same(fresh, stored):
            return fresh
        try:
            kept = stored.overridden(self._card_keys)
        except InputError:  # the keys are those of the usual card
            return fresh
        if not ledger.card_is_inherited and any(cards.value_changes(kept, fresh)):
            return fresh
        return kept if is_repeat or self._is_like_first_source(kept, ledger) else fresh

    def _is_like_first_source(self, stored: Card, ledger: Ledger) -> bool:
        """Tell whether this source has the same usual card as the one that the data set began with."""
        fresh = self.resolved_card
        with suppress(InputError):
            first = replace(self, source=next(iter(ledger.sources)), limit=1)
            return cards.are_same(first.resolved_card, fresh)
        # That source is gone, so the stored card must tell.
        is_same_robot = ledger.card_is_inherited or stored.robot == fresh.robot
        return is_same_robot and not cards.conflicts(stored, fresh)

    def _refuse_other_work(self, ledger: Ledger, out: Path) -> None:
        """Refuse a folder that was made from another source, with a higher limit or with another task."""
        source = str(self._source)
        if ledger.sources and source not in ledger.sources and not self.append:
            raise InputError(
                f"{out} holds other work: the episodes of {next(iter(ledger.sources))}. "
                "Add --append to put these after them, or choose another folder."
            )
        held = len(ledger.episodes) - len(ledger.gone)
        if self.limit and list(ledger.sources) == [source] and held > self.limit:
            raise InputError(f"{out} holds {held} episodes already. Choose another folder for fewer.")
        earlier_task = ledger.sources.get(source)
        if earlier_task and earlier_task != self.task:
            raise InputError(
                f"{out} holds other work: its --task was '{earlier_task}'. Repeat that, or choose another "
                "folder."
            )

    def _commands_anew(self, out: Path) -> str:
        """Return the shell commands that make the data set at `out` again, in a folder beside it."""
        shared = []
        if self.card:
            shared += [
                "--card",
                self.card if self.card in settings.builtins("card") else str(location(self.card)),
            ]
        for key, value in self._card_keys.items():
            shared += ["--set", f"{key}={json.dumps(value, default=str, ensure_ascii=False)}"]
        ledger = Ledger.read(out)
        commands: list[str] = []
        for source, task in ledger.sources.items():
            words = ["embodia", "ingest", source, f"{out}-mended", *shared]
            if task:
                words += ["--task", task]
            if source == str(self._source):
                words += ["--limit", str(self.limit)] if self.limit else []
            elif "://" in source:  # its own limit is not stored, and it may be huge
                words += ["--limit", str(len(ledger.known_from(source)))]
            commands.append(shlex.join([*words, "--append"] if commands else words))
        return " && ".join(commands)


def _refuse_card(card: Card, update: Update, is_repeat: bool) -> None:
    """Refuse a new card that changes values, or that comes with the episodes of a new source."""
    if is_repeat:
        change = describing.value_change(update.recordings, update.tasks, update.card, card, update.workers)
    else:
        change = next(cards.value_changes(update.card, card), None)
    if change:
        raise InputError(
            f"{update.out} holds other work: {change}. A new card may change only the description. Choose "
            "another folder, or delete this one to start again."
        )
    if not is_repeat:
        raise InputError(
            f"{update.out} holds other work: {cards.any_change(update.card, card)}. To append, give "
            "its card, or first apply this one by repeating its own ingest with it. Or choose another folder."
        )


def _draft_path(out: Path) -> Path:
    """Return a place for a draft card on this machine, where it can be edited."""
    return (Path.cwd() if is_remote(out) else out.parent) / f"{out.name}.card.yaml"
