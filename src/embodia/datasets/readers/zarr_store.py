"""This module reads the zarr stores of UMI and Diffusion Policy."""

from embodia.datasets.readers import Reader
from embodia.platform.storage import Source


class ZarrReader(Reader):
    """This reader recognises no source yet."""

    @staticmethod
    def recognises(source: Source) -> bool:
        return False
