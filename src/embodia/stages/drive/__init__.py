"""This package holds the drive stage, in which policies move a robot in real time and are recorded."""

from embodia.stages.drive.stage import Drive

__all__ = ["Drive"]
