"""This command packs the check into one archive, for a machine that has torch but no network.

The packages come through uv, from whichever index it is set to use, at the versions in constraints.txt.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.gpu_check import PACKAGES, ROOT

NAME, MOST_BYTES = "embodia-gpu-kit", 60 * 2**20
HERE = Path(__file__).parent
_TARGET = ("--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28")


def install(folder, *requirements):
    """The packages are unpacked here, so that the other machine needs no installer."""
    uv = shutil.which("uv", path=f"{os.environ['PATH']}:{ROOT / '.tools/uv/bin'}")
    if not uv:
        sys.exit("The kit is built with uv. `make setup` installs it.")
    command = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--target", folder, *_TARGET]
    if subprocess.run([*command, "--no-deps", *requirements], cwd=ROOT, check=False).returncode:
        sys.exit("The kit's packages could not be installed: uv gives the cause above.")


def fill(kit):
    wheels = ("--only-binary", ":all:", "--constraint", "constraints.txt")
    install(kit / PACKAGES, *wheels, "--requirement", HERE / "brought.txt")
    # uv would otherwise reuse a wheel that it built before the code changed.
    install(kit / PACKAGES, "--reinstall-package", "embodia", ROOT)
    # The scripts name this machine's Python, and the record names this checkout.
    shutil.rmtree(kit / PACKAGES / "bin", ignore_errors=True)
    for record in (kit / PACKAGES).glob("embodia-*.dist-info/direct_url.json"):
        record.unlink()
    code = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("tests/**/*.py")]
    for file in [*code, HERE / "expected.txt", ROOT / "pyproject.toml", ROOT / "LICENSE"]:
        copy = kit / file.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    shutil.copyfile(ROOT / "docs/guides/gpu-check.md", kit / "README.md")
    shutil.copyfile(HERE / "check.sh", kit / "check")
    (kit / "check").chmod(0o755)


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def pack(kit, archive, most_bytes=MOST_BYTES):
    with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
        unfinished = Path(folder, archive.name)
        with tarfile.open(unfinished, "w:gz", compresslevel=6, dereference=True) as tar:
            tar.add(kit, NAME, filter=_without_owner)
        if (size := unfinished.stat().st_size) > most_bytes:
            sys.exit(f"The kit takes {size / 2**20:.1f} MiB, and may take only {most_bytes / 2**20:g}.")
        unfinished.replace(archive)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for the archive")
    archive = parser.parse_args().out / f"{NAME}.tar.gz"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder, NAME))
        pack(Path(folder, NAME), archive)
    print(f"{archive} takes {archive.stat().st_size / 2**20:.1f} MiB.")
    print(f"On the other machine: tar -xzf {archive.name} && {NAME}/check")


if __name__ == "__main__":
    main()
