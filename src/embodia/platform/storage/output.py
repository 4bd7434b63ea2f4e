"""A stage's output folder. Repeating a command resumes it or finds it done, and overwrites nothing."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.platform.config.inputs import as_stored, differences
from embodia.platform.storage import locks
from embodia.platform.storage.files import location, read_stored, write_json
from embodia.schema import Schema

BOOKKEEPING = ".embodia"


class StageRequest(Schema):
    version: int = 1
    stage: str
    request: dict[str, Any]  # all that decides what the stage makes


@contextmanager
def claim(out: str | Path, stage: str, request: Mapping[str, Any], work: str | None = None) -> Iterator[Path]:
    """Holds `out` for one request, and yields its absolute path.

    `work` names the only entry worth keeping, if the stage also leaves logs.
    """
    out = location(out)
    job = StageRequest(stage=stage, request=as_stored(request))
    job_file = out / BOOKKEEPING / "job.json"
    refuse_foreign(out, stage)
    with ExitStack() as held:
        try:
            held.enter_context(locks.hold(job_file.with_name("lock")))
        except locks.Taken as error:
            raise InputError(
                f"Another command is writing to {out}. Wait for it, or choose another folder."
            ) from error
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"{out} cannot be written ({cause}). Choose another folder.") from error
        # An attempt that was refused before it made anything does not bind the folder.
        if job_file.exists() and (_holds_work(out) or scratch(out).exists()):
            old = read_stored(job_file, StageRequest)
            if not work or old.stage != stage or (out / work).exists():
                _refuse_other_work(out, old, stage, request)
        try:
            write_json(job_file, job)
            yield out
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise _cannot_write(out, error) from error
            raise


def _cannot_write(out: Path, error: OSError) -> InputError:
    return InputError(
        f"Writing {error.filename or out} failed ({error.strerror or error}). "
        "Free some space or mend the cause, then run the same command: it goes on from here."
    )


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Faults in reading have been named by now, so what is left is the output's disk."""
    try:
        yield
    except OSError as error:
        raise _cannot_write(out, error) from error


def refuse_foreign(out: Path, stage: str) -> None:
    """It writes nothing, so a dry run can ask."""
    job_file = out / BOOKKEEPING / "job.json"
    if not out.exists() or (out.is_dir() and not _holds_work(out)):
        return
    if not job_file.exists():
        raise InputError(
            f"{out} exists, and `embodia {stage}` did not make it. Choose a new or empty folder."
        )
    if (maker := read_stored(job_file, StageRequest).stage) != stage:
        raise InputError(f"{out} holds the output of `embodia {maker}`. Choose another folder.")


def scratch(out: Path) -> Path:
    """Where a stage keeps unfinished pieces."""
    return out / BOOKKEEPING / "scratch"


def _holds_work(out: Path) -> bool:
    return any(entry.name != BOOKKEEPING for entry in out.iterdir())


def _refuse_other_work(out: Path, old: StageRequest, stage: str, inputs: Mapping[str, Any]) -> None:
    if old.stage != stage:
        raise InputError(f"{out} holds the output of `embodia {old.stage}`. Choose another folder.")
    for key, before, now in differences(old.request, inputs):
        raise InputError(
            f"{out} holds other work: its {key} was {before}, and is now {now}. "
            "Choose another folder, or delete this one to start again."
        )
