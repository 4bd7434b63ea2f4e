"""This module passes a simulator's own options to it, for each form of the record stage."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from embodia import simulators
from embodia.platform import plugins
from embodia.platform.config import settings
from embodia.schema import Schema
from embodia.simulators import Simulator


class RecordKeys(Schema):
    """These are the keys of `record --set`."""

    simulator: dict[str, Any] = Field(default_factory=dict)
    """The simulator's own options, as in a suite. Record with those that you will evaluate with."""


def simulator_options(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the simulator's options among the dotted keys of --set, and refuse any other key."""
    return settings.validate({}, overrides, RecordKeys, lambda _: "--set").simulator


def open_simulator(task: str, options: Mapping[str, Any] | None = None) -> Simulator:
    """Build the simulator of `task`, and put a mistake in its options in a user's words."""
    name, colon, _ = task.partition(":")
    if options and colon:
        schema = getattr(plugins.load("simulators", name), "Options", None)
        if schema:
            settings.validate(dict(options), {}, schema, lambda _: f"The options of {name}")
    return simulators.create(task, options)


def as_inputs(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options as a stage's inputs. Without options there is no key, as in folders of 0.1.0."""
    return {"simulator": dict(options)} if options else {}
