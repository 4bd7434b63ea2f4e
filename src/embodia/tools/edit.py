"""This module holds `embodia edit`, which drops, relabels, trims or holds out episodes of a data set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from embodia.datasets import findings
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.datasets.editing import Change, Editor, parse_episodes
from embodia.datasets.edits import Edits
from embodia.datasets.mix import is_checked_for
from embodia.errors import InputError, unknown_name


def edit(
    path: str | Path, card: str | None, episodes: str | None, finding: str | None, change: Change
) -> dict[str, Any]:
    """Make a change to the `episodes`, or else to those with `finding`, and return a summary."""
    editor = _open(path, card)
    chosen, notes = _choose(editor, episodes, finding, change)
    outcome = editor.change(chosen, change)
    if chosen and change.dropped is False and not outcome.before:
        notes.append("None of them is dropped. To take back their other edits, give --reset.")
    return _summary(editor.recorded, outcome.edits, sorted(outcome.before), outcome.notes + notes)


def propose_subtasks(
    path: str | Path,
    card: str | None,
    episodes: str | None,
    finding: str | None,
    model: str,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Let a model label the chosen episodes, by default all, and return a summary."""
    from embodia.tools.subtask_proposals import propose

    editor = _open(path, card)
    chosen, notes = _choose(editor, episodes, finding, Change())
    changed, remarks = propose(editor, chosen, model, overrides)
    return _summary(editor.recorded, editor.stored_edits(), changed, remarks + notes)


def _open(path: str | Path, card: str | None) -> Editor:
    return Editor(Dataset(path, load_card(card) if card else None, edits=Edits()))


def _choose(
    editor: Editor, episodes: str | None, finding: str | None, change: Change
) -> tuple[list[int], list[str]]:
    """Return the `episodes`, or those with `finding`, or else all; and a note if that leaves none."""
    count = len(editor.recorded.lengths)
    if finding is None:
        return list(range(count)) if episodes is None else parse_episodes(episodes, count), []
    chosen = _with_finding(editor, finding, change)
    return chosen, [] if chosen else [f"No episode has the finding {finding}."]


def _summary(recorded: Dataset, edits: Edits, changed: list[int], notes: list[str]) -> dict[str, Any]:
    kept = edits.kept(len(recorded.lengths))
    return {
        "changed": sorted(changed),
        "episodes": len(kept),
        "frames": int(edits.applied_to(recorded.episodes)["length"].to_numpy()[kept].sum()),
        "dropped": edits.having("dropped"),
        "trimmed": edits.having("trim"),
        "held_out": edits.having("held_out"),
        "notes": notes,
    }


def _with_finding(editor: Editor, finding: str, change: Change) -> list[int]:
    """Return the episodes that have a finding. To take edits back, it is looked for in the recordings."""
    recorded = editor.recorded
    if finding not in findings.FINDINGS:
        raise unknown_name("finding", finding, findings.FINDINGS)
    if not is_checked_for(recorded, [finding]):
        raise InputError(
            f"{recorded.root} has not been checked for '{finding}', as `embodia ingest` did not make it. "
            "Ingest it, or give the --episodes that `embodia inspect` names."
        )
    edits = Edits() if change.reset else editor.stored_edits()
    names = findings.of_table(edits.applied_to(recorded.episodes))
    return [episode for episode, own in enumerate(names) if finding in own]
