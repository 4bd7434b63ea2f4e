"""This module guards a stage's output folder.

Repeating a command resumes its work or finds it done, and overwrites nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from embodia.errors import OUT_OF_SPACE, InputError
from embodia.platform.config.inputs import as_stored
from embodia.platform.storage import changes, locks
from embodia.platform.storage.files import location, read_stored, write_json
from embodia.schema import Schema

BOOKKEEPING = ".embodia"  # the folder within an output that holds its request, its lock and unfinished work

_START_AGAIN = "Choose another folder, or delete this one to start again."


class StageRequest(Schema):
    """A stage request is stored in an output folder, and says what the folder was made for."""

    version: int = 1
    stage: str
    request: dict[str, Any]  # all that decides what the stage makes


@contextmanager
def claim(
    out: str | Path,
    stage: str,
    request: Mapping[str, Any],
    work: str | None = None,
    advice: str | None = None,
) -> Iterator[Path]:
    """Hold the folder `out` for one request, and yield its absolute path.

    A folder is refused if another command writes to it, or if it holds the work of another request. If the
    stage also leaves logs, `work` names the only entry that is worth keeping. `advice` tells the user
    what to do about another request's work.
    """
    out = location(out)
    new = StageRequest(stage=stage, request=as_stored(request))
    request_file = _request_file(out)
    refuse_foreign(out, stage)
    with locked(out):
        # An attempt that was refused before it made anything does not bind the folder.
        if request_file.exists() and (_holds_work(out) or scratch(out).exists()):
            old = read_stored(request_file, StageRequest)
            if not work or old.stage != stage or (out / work).exists():
                _refuse_other_work(out, old, stage, request, advice or _START_AGAIN)
        try:
            write_json(request_file, new)
            yield out
        except OSError as error:
            if error.errno in OUT_OF_SPACE:
                raise _cannot_write(out, error) from error
            raise


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Report any OSError in the block as a failure to write to `out`.

    Use it where faults in reading have already been turned into other errors.
    """
    try:
        yield
    except OSError as error:
        raise _cannot_write(out, error) from error


def refuse_foreign(out: Path, stage: str) -> None:
    """Refuse a folder with files that `stage` did not make. This writes nothing, so a dry run can call it."""
    if not out.exists() or (out.is_dir() and not _holds_work(out)):
        return
    if not _request_file(out).exists():
        raise InputError(
            f"{out} exists, and `embodia {stage}` did not make it. Choose a new or empty folder."
        )
    _refuse_other_stage(out, read_stored(_request_file(out), StageRequest), stage)


def scratch(out: Path) -> Path:
    """Return the folder in which a stage keeps unfinished pieces."""
    return out / BOOKKEEPING / "scratch"


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Hold the lock of the folder `out` during the block, or raise `InputError` if another command has it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locks.hold(out / BOOKKEEPING / "lock"))
        except locks.WorkersSurvive as error:
            raise InputError(
                f"Workers of a command that was killed still write to {out}. Give this command again when "
                "they have ended, or choose another folder."
            ) from error
        except locks.Taken as error:
            raise InputError(
                f"Another command is writing to {out}. Wait for it, or choose another folder."
            ) from error
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"{out} cannot be written ({cause}). Choose another folder.") from error
        yield


def _request_file(out: Path) -> Path:
    return out / BOOKKEEPING / "job.json"


def _cannot_write(out: Path, error: OSError) -> InputError:
    return InputError(
        f"Writing {error.filename or out} failed ({error.strerror or error}). "
        "Free some space or mend the cause, then run the same command: it goes on from here."
    )


def _holds_work(out: Path) -> bool:
    return any(entry.name != BOOKKEEPING for entry in out.iterdir())


def _refuse_other_stage(out: Path, old: StageRequest, stage: str) -> None:
    if old.stage != stage:
        raise InputError(f"{out} holds the output of `embodia {old.stage}`. Choose another folder.")


def _refuse_other_work(
    out: Path, old: StageRequest, stage: str, inputs: Mapping[str, Any], advice: str
) -> None:
    """Refuse a folder that was made for another request, naming the first inputs that differ."""
    _refuse_other_stage(out, old, stage)
    changed = changes.describe(old.request, inputs)
    if changed:
        raise InputError(f"{out} holds other work: {changed}. {advice}")
