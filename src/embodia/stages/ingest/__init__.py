"""This package holds the ingest stage."""

from embodia.stages.ingest.stage import Ingest

__all__ = ["Ingest"]
