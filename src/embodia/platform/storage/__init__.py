"""This package reads and writes files on disks, in S3 and on the web, and locks output folders."""

from embodia.platform.storage.source import Source

__all__ = ["Source"]
