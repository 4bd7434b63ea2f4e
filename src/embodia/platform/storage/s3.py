"""Paths in S3 and stores like it, made to behave as pathlib's do. AWS's own variables say where and who."""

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
_SMALLEST_PART = 5 << 20  # of an upload in parts
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


class _Store(S3FileSystem):
    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Every failure is an OSError, as on a disk, and none quotes the server's address or a key."""
        try:
            return await super()._call_s3(method, *arguments, **options)
        except (NoCredentialsError, PartialCredentialsError):
            raise PermissionError(errno.EACCES, "there are no credentials") from None
        except ProfileNotFound:
            raise
        except BotoCoreError as error:
            raise ConnectionError(errno.EIO, f"{_server()} does not answer: {type(error).__name__}") from None
        except PermissionError:
            raise PermissionError(errno.EACCES, f"{_server()} refuses the credentials") from None

    call_s3 = sync_wrapper(_call_s3)

    async def _mkdir(self, path: str, *arguments: Any, **options: Any) -> None:
        """A folder is there once it holds a file. s3fs would create a mistyped bucket."""


class StorePath(S3Path):
    """fsspec takes brackets and stars in a name for a pattern. Here they are only part of the name."""

    __slots__ = ()

    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        return _Store(**{"use_listings_cache": False, **storage_options})  # other nodes write there too

    def glob(self, pattern: str, **_: Any) -> Iterator[Self]:
        folder = self.path.rstrip("/")
        fixed = re.split(r"[*?\[]", pattern)[0].split("/")[:-1]
        depth = None if "**" in pattern else pattern.count("/") + 1 - len(fixed)
        wanted = re.compile(glob_translate(pattern))
        for name in self.fs.find("/".join([folder, *fixed]), maxdepth=depth, withdirs=True):
            if (relative := name.removeprefix(folder).strip("/")) and wanted.match(relative):
                yield self / relative

    def rglob(self, pattern: str, **_: Any) -> Iterator[Self]:
        return self.glob(f"**/{pattern}")

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok and not self.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        self.fs.rm_file(self.path)

    def request(self, method: str, **options: Any) -> Any:
        bucket, _, key = self.path.partition("/")
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **options)

    def append_bytes(self, data: bytes) -> None:
        """Replaces the object in one step. s3fs's own append mode empties it if the first request fails."""
        try:
            size = self.request("head_object")["ContentLength"]
        except FileNotFoundError:
            size = 0
        if size < _SMALLEST_PART:
            self.request("put_object", Body=(self.fs.cat_file(self.path) if size else b"") + data)
            return
        upload = {"UploadId": self.request("create_multipart_upload")["UploadId"]}
        old = self.request("upload_part_copy", PartNumber=1, CopySource=self.path, **upload)["CopyPartResult"]
        new = self.request("upload_part", PartNumber=2, Body=data, **upload)
        parts = [{"PartNumber": 1, "ETag": old["ETag"]}, {"PartNumber": 2, "ETag": new["ETag"]}]
        self.request("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)


register_implementation("s3", StorePath, clobber=True)


def reach(url: str) -> StorePath:
    """Tries the server, the credentials and the bucket, so that a mistake in them is told before any work."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):  # not quoted, as it may hold a password
        raise InputError(f"An S3 address is s3://BUCKET/FOLDER. Credentials go in {_KEYS}.")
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
            f"{path} cannot be reached: {error.strerror}. Set {_KEYS}, or AWS_PROFILE, for this bucket."
        ) from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, ConnectionError) else f"{_server()} is no S3 server"
        raise InputError(
            f"{path} cannot be reached: {cause}. Check the network, and that AWS_ENDPOINT_URL is your "
            "server's http:// or https:// address."
        ) from None
    return path


def endpoint() -> str | None:
    """That of a store other than AWS's own."""
    return next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)


def _server() -> str:
    url = endpoint() or "the S3 server"
    return public_address(url) if "://" in url else url.rpartition("@")[2]
