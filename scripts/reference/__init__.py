"""This package writes the generated pages of docs/reference/ from the code. `make docs` runs it."""
