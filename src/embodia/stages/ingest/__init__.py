"""This package holds the ingest stage."""
