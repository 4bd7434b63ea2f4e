"""A build hook: the sdist and the wheel say which commit they were built from."""

import runpy
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class StampCommit(BuildHookInterface):
    def initialize(self, version, build_data):
        code = runpy.run_path(str(Path(self.root, "src/embodia/platform/code.py")))
        commit = code["commit_of"](Path(self.root))
        if version == "editable" or not commit:  # a checkout asks git, and an sdist has its stamp already
            return
        self._scratch = tempfile.TemporaryDirectory()
        stamp = Path(self._scratch.name, code["STAMP"])
        stamp.write_text(commit + "\n")
        package = "src/embodia" if self.target_name == "sdist" else "embodia"
        build_data["force_include"][str(stamp)] = f"{package}/{stamp.name}"
