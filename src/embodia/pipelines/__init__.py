"""The stages, and whole jobs made of them."""
