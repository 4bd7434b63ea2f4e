"""This package reads and writes files on disks, in object stores and on the web, and locks output folders."""

from embodia.platform.storage.source import Source

__all__ = ["Source"]
