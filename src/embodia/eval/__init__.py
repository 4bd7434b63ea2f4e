"""This package stores the episodes of a closed-loop evaluation, scores them, and writes the report."""
