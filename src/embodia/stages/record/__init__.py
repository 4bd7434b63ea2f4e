"""This package holds the record stage in its three forms: by an expert, by keyboard, and by replay."""

from embodia.stages.record.expert import RecordExpert
from embodia.stages.record.keyboard import RecordKeyboard
from embodia.stages.record.options import simulator_options
from embodia.stages.record.replaying import RecordReplays

__all__ = ["RecordExpert", "RecordKeyboard", "RecordReplays", "simulator_options"]
