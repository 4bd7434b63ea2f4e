"""This package holds `embodia view`, a local page on which a data set's episodes are watched and edited."""

from embodia.tools.view.server import view

__all__ = ["view"]
