"""This module holds the errors that users can mend themselves, and helps to word them."""

import difflib
import errno
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a quota, or a limit on a file's size


class InputError(Exception):
    """The input is bad. The message names the file, the cause and the fix, and the command exits 2."""


class NewerFormat(InputError):
    """A later version wrote the file. It is not damaged, and must be left as it is."""


class StandIn(InputError):
    """Something else lies in a file's place, such as a Git LFS pointer. Copying it again would not help."""


class Unreachable(InputError):
    """A server keeps failing, or refuses access. That says nothing about the file that was asked for."""


class Absent(InputError):
    """Something optional is not there. The message says how to get it, and `doctor` counts no failure."""


class Unfinished(Exception):
    """Faults left some of the work undone. The message says how to go on, and the command exits 1."""


@dataclass(frozen=True)
class Check:
    """A check is one line of `embodia doctor`. What is "absent" is optional, and so no failure."""

    name: str  # what was probed
    status: Literal["ok", "absent", "failed"]  # how the probe ended
    detail: str  # that of a failure ends with the fix

    @property
    def ok(self) -> bool:
        """Whether the check did not fail."""
        return self.status != "failed"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else all of them."""
    names = sorted(known)
    nested = [known_name for known_name in names if known_name.startswith(f"{name}.")]
    if len(nested) > 1:  # `name` is a group of keys, and a guess at one of them could mislead
        return f"Choose from: {', '.join(nested)}."
    close = difflib.get_close_matches(name, names, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not among the `known` ones of its kind, with a suggestion."""
    return InputError(f"There is no {kind} '{name}'. {suggestion(name, known)}")
