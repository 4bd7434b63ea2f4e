"""This bridge runs a batch of scenes of one Isaac Lab task for Embodia, with Isaac Lab's Python.

It imports nothing of Embodia's, and `simulators/external/server.py` loads it. Isaac Lab is imported inside
the functions, because much of it may be imported only after its runtime has been launched.
"""

from .environment import create

__all__ = ["create"]
