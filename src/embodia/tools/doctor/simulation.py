"""This module probes ManiSkill's Vulkan driver. The other simulators have a `check_installation`."""

import os
from importlib.util import find_spec

from embodia.errors import Absent


def probe_vulkan() -> str:
    """Find a Vulkan driver that ManiSkill can render with."""
    from embodia.simulators import vulkan

    if not find_spec("mani_skill"):
        raise Absent("Only ManiSkill needs it. It is the extra `sim`, as in: pip install '.[sim]'")
    vulkan.select()
    return f"ManiSkill has a driver: {os.environ.get('VK_ICD_FILENAMES', 'the one of the system')}."
