"""This package decodes, encodes and previews video."""
