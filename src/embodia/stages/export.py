"""The export stage: a checkpoint becomes a folder that another library loads."""

import shutil
from pathlib import Path

from embodia import checkpoints
from embodia.errors import InputError, unknown_name
from embodia.platform.code import code_version
from embodia.platform.storage.files import write_json
from embodia.platform.storage.output import StageResult, claim, scratch
from embodia.policies import Exported, PolicySettings


def export(
    policy: str | Path, out: str | Path, *, to: str | None = None, embodiment: str | None = None
) -> StageResult:
    """Of a run, the last checkpoint is exported. Without `to`, it is for the policy's own library."""
    if to is not None and to not in PolicySettings.LIBRARIES:
        raise unknown_name("library to export to called", to, PolicySettings.LIBRARIES)
    checkpoint = checkpoints.find(policy)[-1]
    spec = checkpoint.as_base()
    libraries = spec.kind.LIBRARIES
    if (to := to or libraries[0]) not in libraries:
        raise InputError(
            f"{checkpoint.path} is a {spec.type} policy, which {to} cannot load. Leave out --to."
        )
    if to == "lerobot" and embodiment is None and len(spec.robots) > 1:
        names = ", ".join(robot.name for robot in spec.robots)
        raise InputError(
            f"LeRobot takes one embodiment, and {checkpoint.path} has {names}. Add --embodiment."
        )
    robot = 0 if embodiment is None else spec.robot_named(embodiment)
    with claim(out, "export", {"checkpoint": checkpoint.identity, "to": to, "embodiment": embodiment}) as out:
        reused = (out / Exported.FILE).exists()  # it is written last
        if not reused:
            shutil.rmtree(scratch(out), ignore_errors=True)
            spec.kind.export(spec, robot, to, scratch(out))
            (scratch(out) / Exported.FILE).unlink(missing_ok=True)  # the base model may itself be an export
            for entry in scratch(out).iterdir():
                shutil.rmtree(out / entry.name, ignore_errors=True)
                entry.replace(out / entry.name)
            scratch(out).rmdir()
            side_file = Exported(
                step=checkpoint.step,
                settings=spec.settings,
                robots=spec.robots,
                checkpoint=checkpoint.record,
                code=code_version(),
            )
            write_json(out / Exported.FILE, side_file)
        return StageResult(out, reused, {"checkpoint": str(checkpoint.path), "out": str(out), "to": to})
