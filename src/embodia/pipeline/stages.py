"""This module keeps track of one walk over a job's stages, which runs the missing ones or only lists them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from embodia.pipeline.folders import Folder, Folders
from embodia.platform import progress


@dataclass(frozen=True)
class VisitedStage:
    """A visited stage is a line of the job's summary: where its output goes, and whether it was there."""

    name: str
    out: Path
    reused: bool
    remark: str


class StageRunner:
    """A runner is handed each stage of a job in turn, and runs those that are not done.

    Given `scratch`, a folder for placeholder data sets, it only plans: nothing runs or is written to `out`.
    A stage that is finished in one of `other_outputs` counts as done.
    """

    def __init__(
        self, out: Path, other_outputs: Sequence[Path], scratch: Path | None = None, dry_run: bool = False
    ) -> None:
        self.out = out
        self.scratch = scratch
        self.dry_run = dry_run  # no walk that executes will follow this one
        self.folders = Folders(out, other_outputs)
        self.visited: dict[Path, VisitedStage] = {}

    @property
    def executes(self) -> bool:
        """Whether missing stages are run, and not only listed."""
        return self.scratch is None

    @property
    def all_reused(self) -> bool:
        """Whether every stage so far was done already."""
        return all(stage.reused for stage in self.visited.values())

    def run(
        self, name: str, folder: Folder, done: bool, make: Callable[[], object], remark: str = ""
    ) -> bool:
        """Call `make` unless the stage is `done`, and return whether its output is there now.

        A stage that several variants share is visited only once.
        """
        if folder.path in self.visited:
            return done
        remark = "; ".join(text for text in (folder.reason, remark) if text)
        self.visited[folder.path] = VisitedStage(name, folder.path, done, remark)
        if self.executes and not done:
            message = f"{name}: writing {folder.path}"
            progress.say(f"{message} ({remark})" if remark else message)
            folder.update_record(finished=False)
            folder.save_record()
            make()
            folder.update_record(finished=True)
            folder.save_record()
        return done or self.executes
