"""One pass over a job's stages, which either runs what is missing or only notes it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from embodia.pipeline.folders import Folder, Folders
from embodia.platform import progress


@dataclass(frozen=True)
class Visit:
    name: str
    out: Path
    reused: bool
    remark: str


class Stages:
    def __init__(self, out: Path, scratch: Path | None = None, dry_run: bool = False) -> None:
        """With `scratch`, a folder for stand-ins, nothing runs and nothing is written to `out`."""
        self.out, self.scratch, self.folders = out, scratch, Folders(out)
        self.dry_run = dry_run  # no pass that acts will follow
        self.met: dict[Path, Visit] = {}

    @property
    def acts(self) -> bool:
        return self.scratch is None

    def run(
        self, name: str, folder: Folder, done: bool, make: Callable[[], object], remark: str = ""
    ) -> bool:
        """Returns whether the output is there now. Variants that share a stage meet it once."""
        if folder.path in self.met:
            return done
        remark = "; ".join(filter(None, [folder.reason, remark]))
        self.met[folder.path] = Visit(name, folder.path, done, remark)
        if self.acts and not done:
            progress.say(f"{name}: writing {folder.path}" + f" ({remark})" * bool(remark))
            folder.change(finished=False)
            folder.save()
            make()
            folder.change(finished=True)
            folder.save()
        return done or self.acts
