"""This package checks recordings and data sets, and writes a page that shows them."""
