"""This module lets a vision-language model propose subtasks for episodes that have none.

The model is asked what a planner is asked while it acts, but about recorded pictures.
"""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from itertools import batched
from typing import Any

from embodia.checkpoints import planner_ref
from embodia.datasets import subtasks
from embodia.datasets.dataset import Dataset
from embodia.datasets.editing import Editor
from embodia.datasets.edits import Edits
from embodia.datasets.episode import CAPTION_SEPARATOR
from embodia.datasets.subtasks import Subtasks
from embodia.datasets.windows import Span
from embodia.errors import InputError, Unfinished
from embodia.platform import progress
from embodia.platform.config import settings
from embodia.policies import planning
from embodia.policies.planning import DONE, Planner, Question
from embodia.policies.planning_settings import SECTION, AskingSettings, Questioner
from embodia.policies.remote import ServerFault

_EPISODES_AT_ONCE = 8  # their questions make one batch, and their labels are stored together

# A search yields questions, is sent each answer, and returns the subtasks that it found.
type _Search = Generator[Question, str | None, Subtasks]


def propose(
    editor: Editor, episodes: Sequence[int], model: str, overrides: Mapping[str, Any]
) -> tuple[list[int], list[str]]:
    """Store a model's subtasks for those `episodes` that have none. Return the changed ones, and notes."""
    for key in settings.split_section(SECTION, overrides)[1]:
        raise InputError(f"`embodia edit` has no setting {key}. Its keys start with `{SECTION}.`.")
    chosen = settings.of_section(SECTION, AskingSettings, overrides)
    reference = planner_ref.resolve(model, chosen)
    recorded = editor.recorded
    questioner = reference.questioner(recorded.embodiment.cameras, chosen)
    edits = editor.stored_edits()
    edited = Dataset(recorded.root, recorded.card, edits=edits)
    obstacles = {episode: _obstacle(editor, edits, edited, episode) for episode in episodes}
    wanted = [episode for episode in episodes if not obstacles[episode]]
    stride = max(round(chosen.interval * recorded.embodiment.fps), 1)
    changed: list[int] = []
    if wanted:
        planner = reference.load()
        with progress.bar("propose", len(wanted)) as report:
            for done, batch in enumerate(batched(wanted, _EPISODES_AT_ONCE)):
                found = _run(
                    planner, {episode: _search(edited, episode, questioner, stride) for episode in batch}
                )
                changed += editor.add_proposals(found).before
                obstacles |= {
                    episode: "the model named no subtask" for episode in batch if not found[episode]
                }
                report(done * _EPISODES_AT_ONCE + len(batch))
    counts = Counter(filter(None, obstacles.values()))
    notes = [f"Left {count:,} of the episodes alone, as {cause}." for cause, count in counts.items()]
    if changed:
        notes.insert(
            0, f"The subtasks are model-labelled, by {reference.name}. Check them in `embodia view`."
        )
    return changed, notes


def _obstacle(editor: Editor, edits: Edits, edited: Dataset, episode: int) -> str | None:
    """Return why an episode gets no proposal, or None if it does."""
    if edits.of(episode).dropped:
        return "they are dropped"
    if editor.subtasks(episode, edits.of(episode)):
        return "they have subtasks, which --clear-subtasks removes"
    if not edited.goal(episode):
        return "they have no task to divide, which --task gives"
    return None


def _run(planner: Planner, searches: Mapping[int, _Search]) -> dict[int, Subtasks]:
    """Run each episode's search to its end. Every call of the planner batches all that are not over yet."""
    questions = {episode: next(search) for episode, search in searches.items()}
    found = {}
    while questions:
        try:
            answers = planning.ask(planner, list(questions.values()))
        except ServerFault as fault:
            raise Unfinished(f"{fault} What was labelled is kept. Repeat the command to go on.") from fault
        for episode, answer in zip(list(questions), answers, strict=True):
            try:
                questions[episode] = searches[episode].send(answer)
            except StopIteration as end:
                found[episode] = end.value
                del questions[episode]
    return found


def _search(dataset: Dataset, episode: int, questioner: Questioner, stride: int) -> _Search:
    """Ask at every `stride`th frame, and where the answer changes, halve the step to find the very frame.

    The subtasks that it returns count the recorded frames, as an edit does.
    """
    goal = dataset.goal(episode).partition(CAPTION_SEPARATOR)[0]
    last_frame = int(dataset.lengths[episode]) - 1
    starts: dict[int, str] = {}

    def new_subtask_at(frame: int) -> Generator[Question, str | None, str | None]:
        span = Span(dataset, episode, frame, frame)
        pictures = {camera: span.pictures(camera)[0] for camera, _, _ in questioner.cameras}
        so_far = list(starts.values())
        answer = yield questioner.question(pictures, goal, so_far)
        # An untuned model often repeats the goal, which is no step of it.
        is_new = answer and not any(planning.is_same(answer, old) for old in (DONE, goal, *so_far[-1:]))
        return answer if is_new else None

    settled = -1  # up to this frame, the subtasks are known
    for checked in dict.fromkeys([*range(0, last_frame, stride), last_frame]):
        # A step may pass over a short subtask, so ask again after each one that is found in it.
        while settled < checked and (text := (yield from new_subtask_at(checked))):
            start = checked
            while start - settled > 1:
                middle = (settled + start) // 2
                earlier = yield from new_subtask_at(middle)
                if earlier:
                    start, text = middle, earlier
                else:
                    settled = middle
            starts[start] = text
            settled = start
        settled = checked
    trim = dataset.edits.of(episode).trim
    first = trim[0] if trim else 0
    return subtasks.from_starts(((first + start, text) for start, text in starts.items()), "model")
