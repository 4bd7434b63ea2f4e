"""This module makes paths in S3, and in stores like it, behave as pathlib's do.

The server and the credentials come from AWS's own environment variables.
"""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

from botocore.exceptions import BotoCoreError, NoCredentialsError, PartialCredentialsError, ProfileNotFound
from fsspec.asyn import sync_wrapper
from fsspec.utils import glob_translate
from s3fs import S3FileSystem
from upath.implementations.cloud import S3Path
from upath.registry import register_implementation

from embodia.errors import InputError
from embodia.platform.redaction import public_address

_ENDPOINT_VARIABLES = ("FSSPEC_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
_MIN_PART_BYTES = 5 << 20  # S3 asks this of every part of a multipart upload but the last
_KEY_VARIABLES = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


class _Store(S3FileSystem):
    """This file system is s3fs's, changed to fail as a disk does and never to create a bucket."""

    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Make a request. A failure raises an `OSError` that quotes no key and no password in an address."""
        try:
            return await super()._call_s3(method, *arguments, **options)
        except (NoCredentialsError, PartialCredentialsError):
            raise PermissionError(errno.EACCES, "there are no credentials") from None
        except ProfileNotFound:  # `reach` explains this one
            raise
        except BotoCoreError as error:
            raise ConnectionError(errno.EIO, f"{_server()} does not answer: {type(error).__name__}") from None
        except PermissionError:
            raise PermissionError(errno.EACCES, f"{_server()} refuses the credentials") from None

    call_s3 = sync_wrapper(_call_s3)

    async def _mkdir(self, path: str, *arguments: Any, **options: Any) -> None:
        """Do nothing, as a folder exists once it holds a file. s3fs would create a mistyped bucket."""


class StorePath(S3Path):
    """A store path names an object or a folder in S3.

    fsspec takes brackets and stars in a name for a pattern. Here they are only part of the name.
    """

    __slots__ = ()

    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        return _Store(**{"use_listings_cache": False, **storage_options})  # other nodes write there too

    def glob(self, pattern: str, **_: Any) -> Iterator[Self]:
        """Yield the paths under this folder that match `pattern`. List only the folders that could match."""
        folder = self.path.rstrip("/")
        before_wildcards = re.split(r"[*?\[]", pattern)[0]
        fixed_folders = before_wildcards.split("/")[:-1]
        depth = None if "**" in pattern else pattern.count("/") + 1 - len(fixed_folders)
        regex = re.compile(glob_translate(pattern))
        for name in self.fs.find("/".join([folder, *fixed_folders]), maxdepth=depth, withdirs=True):
            relative = name.removeprefix(folder).strip("/")
            if relative and regex.match(relative):
                yield self / relative

    def rglob(self, pattern: str, **_: Any) -> Iterator[Self]:
        """Yield the paths at any depth under this folder that match `pattern`."""
        return self.glob(f"**/{pattern}")

    def unlink(self, missing_ok: bool = False) -> None:
        """Delete exactly this object."""
        if not missing_ok and not self.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        self.fs.rm_file(self.path)

    def request(self, method: str, **options: Any) -> Any:
        """Call a method of S3's API on this object, such as "head_object", and return the response."""
        bucket, _, key = self.path.partition("/")
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **options)

    def append_bytes(self, data: bytes) -> None:
        """Append to the object by replacing it in one step.

        s3fs's own append mode would empty the object if its first request failed.
        """
        try:
            size = self.request("head_object")["ContentLength"]
        except FileNotFoundError:
            size = 0
        if size < _MIN_PART_BYTES:
            contents = self.fs.cat_file(self.path) if size else b""
            self.request("put_object", Body=contents + data)
            return
        # The server copies the old contents as the first part, so only `data` is sent.
        upload = {"UploadId": self.request("create_multipart_upload")["UploadId"]}
        old = self.request("upload_part_copy", PartNumber=1, CopySource=self.path, **upload)["CopyPartResult"]
        new = self.request("upload_part", PartNumber=2, Body=data, **upload)
        parts = [{"PartNumber": 1, "ETag": old["ETag"]}, {"PartNumber": 2, "ETag": new["ETag"]}]
        self.request("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)


register_implementation("s3", StorePath, clobber=True)


def reach(url: str) -> StorePath:
    """Return the path of an s3:// URL. Try the server, credentials and bucket first, to fail early."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):  # the message leaves out the URL, which may hold a password
        raise InputError(f"An S3 address is s3://BUCKET/FOLDER. Credentials go in {_KEY_VARIABLES}.")
    path = StorePath(url.rstrip("/"))
    try:
        path.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
    except ProfileNotFound as error:
        raise InputError(f"{path} cannot be reached: {error}. Mend AWS_PROFILE.") from None
    except FileNotFoundError:
        raise InputError(
            f"{path} cannot be reached: {_server()} has no bucket '{bucket}'. "
            "Create it, or mend its name or AWS_ENDPOINT_URL."
        ) from None
    except PermissionError as error:
        raise InputError(
            f"{path} cannot be reached: {error.strerror}. "
            f"Set {_KEY_VARIABLES}, or AWS_PROFILE, for this bucket."
        ) from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, ConnectionError) else f"{_server()} is no S3 server"
        raise InputError(
            f"{path} cannot be reached: {cause}. Check the network, and that AWS_ENDPOINT_URL is your "
            "server's http:// or https:// address."
        ) from None
    return path


def endpoint() -> str | None:
    """Return the URL of the S3 server that the environment names, or None for AWS's own."""
    for variable in _ENDPOINT_VARIABLES:
        if os.environ.get(variable):
            return os.environ[variable]
    return None


def _server() -> str:
    """Name the server for a message, without any credentials in its address."""
    url = endpoint() or "the S3 server"
    return public_address(url) if "://" in url else url.rpartition("@")[2]
