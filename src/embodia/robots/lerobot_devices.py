"""This module builds and connects robots and teleoperators through LeRobot's own configuration classes."""

import dataclasses
import importlib
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from typing import Any

from embodia.errors import InputError, unknown_name
from embodia.robots.protocol import RobotFault

_GOES_LIMP = "disable_torque_on_disconnect"


def build_robot(values: Mapping[str, Any]) -> Any:
    """Build the robot that `values` describe, with the keys that LeRobot's commands take after `--robot.`."""
    from lerobot.robots import RobotConfig, make_robot_from_config

    config = _configuration("robot", RobotConfig, values)
    _keep_torque(config, values)
    with _as_input_error(f"The robot {values['type']} cannot be set up"):
        return make_robot_from_config(config)


def build_teleoperator(values: Mapping[str, Any]) -> Any:
    """Build the teleoperator that `values` describe, with the keys that LeRobot takes after `--teleop.`."""
    from lerobot.teleoperators import TeleoperatorConfig, make_teleoperator_from_config

    config = _configuration("teleop", TeleoperatorConfig, values)
    with _as_input_error(f"The teleoperator {values['type']} cannot be set up"):
        return make_teleoperator_from_config(config)


def connect(device: Any) -> None:
    """Connect a robot or a teleoperator. One that is not calibrated asks for help in the terminal."""
    with _as_input_error(f"{device.name} cannot be connected"), redirect_stdout(sys.stderr):
        try:
            device.connect()
        except EOFError as error:
            raise InputError(
                f"{device.name} needs calibrating, which takes a terminal. Run lerobot-calibrate with its id."
            ) from error


def disconnect(device: Any) -> None:
    """Disconnect a device if it is connected."""
    with in_use(device):
        if device.is_connected:
            device.disconnect()


@contextmanager
def in_use(device: Any) -> Iterator[None]:
    """Report any error of a device's driver as a `RobotFault`."""
    try:
        yield
    except Exception as error:
        raise RobotFault(f"{device.name} failed ({_cause(error)}). Check its cables and power.") from error


def _configuration(section: str, base: Any, values: Mapping[str, Any]) -> Any:
    import draccus

    _register_devices()
    known_types = base.get_known_choices()
    if values.get("type") not in list(known_types):
        raise unknown_name(f"type of LeRobot {section}", str(values.get("type")), known_types)
    fields = dataclasses.fields(known_types[values["type"]])
    names = [field.name for field in fields]
    for key in values.keys() - {"type", *names}:
        raise unknown_name(f"key of {values['type']}", str(key), names)
    for field in fields:
        has_default = (field.default, field.default_factory) != (dataclasses.MISSING, dataclasses.MISSING)
        if field.init and not has_default and field.name not in values:
            raise InputError(f"{values['type']} needs its {field.name}. Add --set {section}.{field.name}=...")
    with _as_input_error(f"The keys under `{section}` do not suit {values['type']}"):
        return draccus.decode(base, dict(values))


@cache
def _register_devices() -> None:
    """Import LeRobot's devices and its plug-ins, as each registers its type when it is imported."""
    from lerobot.utils.import_utils import register_third_party_plugins

    for kind in ("cameras", "robots", "teleoperators"):
        package = importlib.import_module(f"lerobot.{kind}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            with suppress(ImportError):  # the device needs a library that is not installed
                importlib.import_module(module.name)
    register_third_party_plugins()


def _keep_torque(config: Any, values: Mapping[str, Any]) -> None:
    """Keep the motors of each arm on after the drive, unless the user chose. A limp arm would fall."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name == _GOES_LIMP and field.name not in values:
            setattr(config, field.name, False)
        elif dataclasses.is_dataclass(value):
            _keep_torque(value, values.get(field.name) or {})


@contextmanager
def _as_input_error(what: str) -> Iterator[None]:
    """Report any error in the block as bad input, since drivers raise all kinds for a wrong port or key."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    """Return an error's text on one line, with that of the error behind it if that adds anything."""
    text = " ".join(str(error).split()) or type(error).__name__
    behind = _cause(error.__cause__) if error.__cause__ else ""
    return text if behind in text else f"{text}: {behind}"
