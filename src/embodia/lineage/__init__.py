"""This package records where each output came from, and traces it back."""
