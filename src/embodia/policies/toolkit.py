"""This module offers policy plug-ins the helpers that Embodia's own policies use. It imports no torch.

These names are public, wherever their code comes to lie. `torch_toolkit` has those that need torch.
"""

from embodia.datasets.episode import ACTION, STATE
from embodia.embodiment import columns, unit_ratio, width
from embodia.platform.progress import say
from embodia.platform.storage.files import home, read_json, read_stored, replacing, write_json
from embodia.platform.storage.folders import filling
from embodia.policies.augment_settings import Augment
from embodia.policies.base_model import digest
from embodia.policies.captions import captions
from embodia.policies.conversion import VectorConversion
from embodia.policies.profile import Columns, Profile
from embodia.policies.statistics import column_statistics
from embodia.schema import stable_dump

__all__ = [
    "ACTION",
    "STATE",
    "Augment",
    "Columns",
    "Profile",
    "VectorConversion",
    "captions",
    "column_statistics",
    "columns",
    "digest",
    "filling",
    "home",
    "read_json",
    "read_stored",
    "replacing",
    "say",
    "stable_dump",
    "unit_ratio",
    "width",
    "write_json",
]
