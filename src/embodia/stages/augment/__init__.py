"""This package holds the augment stage."""

from embodia.stages.augment.stage import Augment, mode_settings

__all__ = ["Augment", "mode_settings"]
