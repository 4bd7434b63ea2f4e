"""This package holds the `Reader` protocol, and a reader for each source format."""

from embodia.datasets.readers.protocol import Entry, Reader, episodes_to_probe
from embodia.datasets.recording import Recording

__all__ = ["Entry", "Reader", "Recording", "episodes_to_probe"]
