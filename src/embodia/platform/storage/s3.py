"""This module reaches S3, and stores like it.

The server and the credentials come from AWS's own environment variables.
"""

import errno
import os
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from botocore.exceptions import BotoCoreError, NoCredentialsError, PartialCredentialsError, ProfileNotFound
from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem
from upath.implementations.cloud import S3Path
from upath.registry import register_implementation

from embodia.errors import InputError
from embodia.platform.redaction import public_address
from embodia.platform.storage import network
from embodia.platform.storage.stores import ConditionsUnsupported, Head, StorePath, bucket_and_key

_ENDPOINT_VARIABLES = ("FSSPEC_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
_MIN_PART_BYTES = 5 << 20  # S3 asks this of every part of a multipart upload but the last
_KEY_VARIABLES = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_ALIBABA_OSS = ".aliyuncs.com"
_NOT_UNDERSTOOD = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_IMPLEMENTED)


class _Store(S3FileSystem):
    """This file system is s3fs's, changed to fail as a disk does and never to create a bucket."""

    def __init__(self, **options: Any) -> None:
        options["config_kwargs"] = _client_settings() | (options.get("config_kwargs") or {})
        super().__init__(**options)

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
        except OSError as error:  # botocore has retried a server's fault already
            status = network.status(error)
            if status and network.is_server_fault(status):
                raise ConnectionError(errno.EIO, f"{_server()} answers {status}") from None
            raise

    call_s3 = sync_wrapper(_call_s3)

    async def _mkdir(self, path: str, *arguments: Any, **options: Any) -> None:
        """Do nothing, as a folder exists once it holds a file. s3fs would create a mistyped bucket."""


def _client_settings() -> dict[str, Any]:
    """Return the settings of botocore that a server other than AWS's needs."""
    url = endpoint()
    if not url:
        return {}
    # Many such servers refuse the checksums that botocore adds to every upload, or store them as data.
    checksums = ("request_checksum_calculation", "response_checksum_validation")
    settings: dict[str, Any] = {
        name: "when_required" for name in checksums if f"AWS_{name.upper()}" not in os.environ
    }
    if (urlsplit(url).hostname or "").endswith(_ALIBABA_OSS):  # it takes the bucket only in the host's name
        settings["s3"] = {"addressing_style": "virtual"}
    return settings


class BucketPath(StorePath, S3Path):
    """This path lies in S3, where an object's version is its ETag."""

    __slots__ = ()

    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        return _Store(**{"use_listings_cache": False, **storage_options})  # other nodes write there too

    def head(self) -> Head:
        head = self.request("head_object")
        metadata = {name.lower(): value for name, value in head["Metadata"].items()}
        return Head(head["ContentLength"], head["ETag"], metadata)

    def write_if(self, version: str | None, data: bytes, metadata: dict[str, str]) -> None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            self.request("put_object", Body=data, Metadata=metadata, **condition)
        except OSError as error:
            if network.status(error) in _NOT_UNDERSTOOD:
                raise ConditionsUnsupported from error
            raise

    def write_with_metadata(self, data: bytes, metadata: dict[str, str]) -> None:
        self.request("put_object", Body=data, Metadata=metadata)

    def request(self, method: str, **options: Any) -> Any:
        """Call a method of S3's API on this object, such as "head_object", and return the response."""
        bucket, _, key = self.path.partition("/")
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **options)

    def append_bytes(self, data: bytes) -> None:
        """Append to the object by replacing it in one step.

        s3fs's own append mode would empty the object if its first request failed.
        """
        try:
            size = self.head().size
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


register_implementation("s3", BucketPath, clobber=True)


def reach(url: str) -> BucketPath:
    """Return the path of an s3:// URL. Try the server, credentials and bucket first, to fail early."""
    bucket, key = bucket_and_key(
        url, f"An S3 address is s3://BUCKET/FOLDER. Credentials go in {_KEY_VARIABLES}."
    )
    path = BucketPath(url.rstrip("/"))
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
