"""Which code is running: the package's version and the commit that it was built from."""

import contextlib
import subprocess
from functools import cache
from pathlib import Path

STAMP = "commit.txt"  # in the package; the build writes it
_MODIFIED = ".modified"


@cache
def code_version() -> str:
    """As in 0.1.0+COMMIT, with .modified after it if tracked files differed from that commit."""
    from embodia.version import __version__  # not at the top, as the build runs this file on its own

    package = Path(__file__).parents[1]
    stamp = package / STAMP
    commit = stamp.read_text().strip() if stamp.exists() else commit_of(package.parents[1])
    return "+".join(filter(None, [__version__, commit]))


def commit_in(code: str) -> str:
    return code.partition("+")[2].removesuffix(_MODIFIED)


def commit_of(checkout: Path) -> str | None:
    """It looks no further up, where the repository would be someone else's."""
    if not (checkout / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(command, cwd=checkout, capture_output=True, check=True, timeout=30).stdout
        commit = lines.split()[2].decode()  # the first line is "# branch.oid COMMIT"
        modified = any(not line.startswith(b"#") for line in lines.splitlines())
        return commit + _MODIFIED * modified if commit.isalnum() else None
    return None
