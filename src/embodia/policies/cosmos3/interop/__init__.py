"""This package imports, exports and checks Cosmos3 models in other libraries' formats."""
