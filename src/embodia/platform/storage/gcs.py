"""This module reaches Google Cloud Storage, with the credentials that Google's own libraries would find."""

import errno
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
import fsspec
from fsspec.asyn import sync_wrapper
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from google.auth.exceptions import GoogleAuthError
from requests import RequestException
from upath.implementations.cloud import GCSPath
from upath.registry import register_implementation

from embodia.errors import InputError
from embodia.platform.storage import network
from embodia.platform.storage.stores import Head, StorePath, bucket_and_key

_LOGIN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
_SERVER = "Google Cloud Storage"
_LARGEST_RESENT = 5 << 20  # bytes; the server itself appends to a larger object

logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs a traceback for each error that it raises


class _Store(GCSFileSystem):
    """This file system is gcsfs's, changed to fail as a disk does and never to create a bucket."""

    async def _call(self, *arguments: Any, **options: Any) -> Any:
        """Make a request, which gcsfs retries after a passing failure. A lasting one raises an `OSError`."""
        refusal = PermissionError(errno.EACCES, f"{_SERVER} refuses the credentials")
        try:
            return await super()._call(*arguments, **options)
        except GoogleAuthError:
            raise refusal from None
        except HttpError as error:
            if error.code in network.DENIED:
                raise refusal from None
            raise ConnectionError(errno.EIO, f"{_SERVER} answers {error.code}") from None
        except (aiohttp.ClientError, RequestException, TimeoutError) as error:
            raise ConnectionError(errno.EIO, f"{_SERVER} does not answer: {type(error).__name__}") from None
        except OSError as error:
            if str(error).startswith("Forbidden"):
                raise refusal from None
            raise

    call = sync_wrapper(_call)

    async def _mkdir(self, path: str, *arguments: Any, **options: Any) -> None:
        """Do nothing, as a folder exists once it holds a file. gcsfs would create a mistyped bucket."""

    mkdir = sync_wrapper(_mkdir)

    async def _rm_file(self, path: str, **options: Any) -> None:
        """Delete an object if it is there, as S3 does."""
        with suppress(FileNotFoundError):
            await super()._rm_file(path, **options)


class BucketPath(StorePath, GCSPath):
    """This path lies in Google Cloud Storage, where an object's version is its generation."""

    __slots__ = ()

    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        options: dict[str, Any] = {"use_listings_cache": False}  # other nodes write there too
        if os.environ.get("STORAGE_EMULATOR_HOST"):  # as in Google's client, an emulator gets no credentials
            options["token"] = "anon"
        return _Store(**{**options, **fsspec.config.conf.get("gs", {}), **storage_options})

    def head(self) -> Head:
        bucket, _, key = self.path.partition("/")
        store: Any = self.fs
        details = store.call("GET", "b/{}/o/{}", bucket, key, json_out=True)
        return Head(int(details["size"]), str(details["generation"]), details.get("metadata") or {})

    def write_if(self, version: str | None, data: bytes, metadata: dict[str, str]) -> None:
        self.fs.pipe_file(self.path, data, metadata=metadata, if_generation_match=int(version or 0))

    def write_with_metadata(self, data: bytes, metadata: dict[str, str]) -> None:
        self.fs.pipe_file(self.path, data, metadata=metadata)

    def append_bytes(self, data: bytes) -> None:
        store: Any = self.fs
        try:
            size = self.head().size
        except FileNotFoundError:
            size = 0
        if size < _LARGEST_RESENT:
            contents = store.cat_file(self.path) if size else b""
            store.pipe_file(self.path, contents + data)
            return
        tail = self.with_name(f".{self.name}.tail").path
        store.pipe_file(tail, data)
        store.merge(self.path, [self.path, tail])
        store.rm_file(tail)


register_implementation("gs", BucketPath, clobber=True)


def reach(url: str) -> BucketPath:
    """Return the path of a gs:// URL. Try the server, credentials and bucket first, to fail early."""
    bucket, key = bucket_and_key(
        url, f"An address in {_SERVER} is gs://BUCKET/FOLDER, without credentials. {_LOGIN}."
    )
    path = BucketPath(url.rstrip("/"))
    try:
        store: Any = path.fs
        store.call("GET", "b/{}/o", bucket, prefix=key, maxResults=1)
    except FileNotFoundError:
        raise InputError(
            f"{path} cannot be reached: there is no bucket '{bucket}'. Create it, or mend its name."
        ) from None
    except PermissionError as error:
        raise InputError(f"{path} cannot be reached: {error.strerror}. {_LOGIN}, for this bucket.") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be reached: {network.cause(error)}. Check the network and the bucket's name."
        ) from None
    return path
