"""Installs Isaac Lab into .tools/isaaclab, and links the environment that runs this script to it.

Arguments are further requirements or flags for `uv pip install`, such as isaaclab[isaacsim].
"""

import sys
from pathlib import Path

from scripts import bootstrap

REQUIREMENT = "isaaclab==3.0.0"
FOLDER = bootstrap.TOOLS / "isaaclab"


def main():
    uv = bootstrap.find_uv()
    if not bootstrap.make_venv(uv, FOLDER, "3.12"):
        sys.exit("Could not install Python 3.12. Install it with your package manager, then run make again.")
    install = (uv, "pip", "install", "--python", FOLDER / "bin/python")
    if not bootstrap.succeeds(*install, REQUIREMENT, *sys.argv[1:]):
        sys.exit("Could not install Isaac Lab: uv gives the cause above. Mend it, then run make again.")
    link = Path(sys.prefix, "isaaclab")  # where embodia.simulators.isaaclab looks
    if link.is_symlink():
        link.unlink()
    link.symlink_to(FOLDER)


if __name__ == "__main__":
    main()
