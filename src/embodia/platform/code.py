"""This module tells which code is running: the package's version and the commit that it was built from.

The build runs this file on its own, so it may import nothing from Embodia at its top.
"""

import subprocess
from functools import cache
from pathlib import Path

STAMP = "commit.txt"  # the build writes the commit to this file in the package
_MODIFIED = ".modified"
_GIT_TIMEOUT_SECONDS = 30


@cache
def code_version() -> str:
    """Return the version as in 0.1.0+COMMIT, followed by .modified if tracked files differed from COMMIT."""
    from embodia.version import __version__

    package = Path(__file__).parents[1]
    stamp = package / STAMP
    commit = stamp.read_text().strip() if stamp.exists() else commit_of(package.parents[1])
    return f"{__version__}+{commit}" if commit else __version__


def commit_in(code: str) -> str:
    """Return the bare commit in a result of `code_version`, or "" if it names none."""
    return code.partition("+")[2].removesuffix(_MODIFIED)


def commit_of(checkout: Path) -> str | None:
    """Ask git for a checkout's commit, and add .modified if tracked files differ from it.

    Unlike git, this looks in no folder above `checkout`, where the repository would be someone else's.
    """
    if not (checkout / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(
            command, cwd=checkout, capture_output=True, check=True, timeout=_GIT_TIMEOUT_SECONDS
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    commit = status.split()[2].decode()  # the first line is "# branch.oid COMMIT"
    if not commit.isalnum():  # it is "(initial)" before the first commit
        return None
    modified = any(not line.startswith(b"#") for line in status.splitlines())
    return commit + _MODIFIED if modified else commit
