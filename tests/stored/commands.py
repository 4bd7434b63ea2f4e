"""This module gives commands in an archive's folder, and writes them down so that a test can repeat them."""

import json
import os
from pathlib import Path

import embodia
from tests import support
from tests.stored import archives


def give(command, **changes):
    """Call a command's function, and return its result as JSON values. Changes to `overrides` are added."""
    arguments = command["arguments"] | changes
    if "overrides" in changes:
        arguments["overrides"] = command["arguments"].get("overrides", {}) | changes["overrides"]
    result = getattr(embodia, command["function"])(**arguments)
    return json.loads(json.dumps(result, default=str))


def round_times():
    """Give each file a time in whole seconds. `ingest` notes nanoseconds, which an archive does not keep."""
    for path in Path().rglob("*"):
        seconds = int(path.stat().st_mtime)
        os.utime(path, (seconds, seconds))


class Log:
    """A log gives commands in the current folder, and collects what goes into expected.json."""

    def __init__(self, elsewhere):
        self._elsewhere = elsewhere  # a folder that is not archived
        self.expected = {"commands": {}, "runs": {}, "datasets": {}, "policies": {}, "planners": {}}

    def command(self, function, out, **arguments):
        """Give a command twice, and note what the repeat returns."""
        command = {"function": function, "arguments": arguments | {"out": out}}
        round_times()
        give(command)
        self.expected["commands"][out] = command | {"result": give(command)}

    def run(self, out, more_steps, folder="."):
        """Note the losses that the run in `folder` of a command's output has if it is never stopped.

        `more_steps` holds the overrides under which the command trains longer.
        """
        longer = self._elsewhere / out
        give(self.expected["commands"][out], out=longer, overrides=more_steps)
        losses = support.metrics(longer / folder)
        self.expected["runs"][str(Path(out, folder))] = {"out": out, "more": more_steps, "losses": losses}

    def datasets(self, *names):
        self.expected["datasets"] |= {name: archives.episodes_of(name) for name in names}

    def policies(self, *names):
        self.expected["policies"] |= {name: archives.first_actions(name).tolist() for name in names}

    def planners(self, *names):
        self.expected["planners"] |= {name: archives.first_answer(name) for name in names}
