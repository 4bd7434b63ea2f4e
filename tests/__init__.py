"""A package, because one of our dependencies installs a `tests` that would win over a plain folder."""
