"""This package holds the export stages, which write a policy or a data set for other programs to load."""

from embodia.stages.export.dataset import ExportDataset, is_dataset
from embodia.stages.export.policy import Export
from embodia.stages.export.to_hub import export_to_hub, is_hub_address

__all__ = ["Export", "ExportDataset", "export_to_hub", "is_dataset", "is_hub_address"]
