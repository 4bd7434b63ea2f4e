"""This module reads how the pictures of a data set that describes itself lie."""

from embodia.datasets.layout import SideFile
from embodia.embodiment import Embodiment

HOW_TO_STATE = "repeat its ingest with the orientation, as in --set cameras.NAME.orientation=upright"


def embodiment_of(side_file: SideFile) -> Embodiment:
    """Return a data set's embodiment. Version 0.1.0 stored no orientations, but its card implies them."""
    implied = side_file.card.embodiment.orientations if side_file.card else {}
    return side_file.embodiment.with_orientations(implied)
