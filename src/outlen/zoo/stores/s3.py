"""A zoo on S3-compatible storage. There are no locks or renames here, so conditional writes keep publishers apart."""

import os
import posixpath
import random
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from aiobotocore.session import AioSession
from botocore import exceptions as boto
from fsspec.asyn import get_loop, sync
from s3fs import S3FileSystem

from outlen.errors import OutlenError, UsageError
from outlen.zoo.index import INDEX, MAX_INDEX_BYTES, Index, parse_index
from outlen.zoo.stores.store import Conflict, Unreachable, WritableStore
from outlen.zoo.version import encode

ATTEMPTS = 40
DEADLINE_S = 300.0

_CREDENTIALS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; AWS_ENDPOINT_URL for a store other than AWS; "
    "or AWS_EC2_METADATA_DISABLED=false to use an EC2 instance's role."
)
_TYPES = {"json": "application/json", "md": "text/markdown; charset=utf-8", "html": "text/html; charset=utf-8"}


class _Unsupported(OutlenError):
    """The store does not implement a header that was sent."""


def new_session() -> AioSession:
    """AWS's usual sources of credentials, but for the instance metadata address, which the user must ask for."""
    session = AioSession()
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
        session.set_config_variable("defaults_mode", "legacy")  # "auto" asks that address for the region
    return session


class S3(WritableStore):
    """A zoo at an s3:// address."""

    def __init__(self, location: str) -> None:
        self._bucket, _, prefix = location[len("s3://") :].partition("/")
        if not self._bucket or "@" in self._bucket or "?" in location:
            raise UsageError(f"An S3 zoo looks like s3://bucket/folder. {_CREDENTIALS}")
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.location = f"s3://{self._bucket}/{self._prefix}".rstrip("/")
        self.label = f"the zoo at {self.location}"
        self._conditional = True
        self._files: Any = None

    def read(self, path: str, limit: int) -> bytes:
        return self._get(path, limit)[0]

    def folders(self, path: str) -> list[str]:
        prefix = f"{self._prefix}{path}/" if path else self._prefix
        found: list[str] = []
        page: dict[str, str] = {}
        with suppress(FileNotFoundError), self._explained(path):
            while True:
                reply = self._connect().call_s3(
                    "list_objects_v2", Bucket=self._bucket, Prefix=prefix, Delimiter="/", **page
                )
                found += [entry["Prefix"][len(prefix) : -1] for entry in reply.get("CommonPrefixes", ())]
                if not reply.get("IsTruncated"):
                    break
                page = {"ContinuationToken": reply["NextContinuationToken"]}
        return found

    @contextmanager
    def writing(self) -> Iterator[list[str]]:
        self._conditional = self._honours_conditions()
        warning = (
            f"The store behind {self.location} does not honour conditional writes (If-None-Match and If-Match), so "
            "it cannot promise concurrent publishers a version each. Let only one publish or promote at a time."
        )
        yield [] if self._conditional else [warning]

    def create(self, folder: str, files: Mapping[str, bytes]) -> bool:
        # The first file, the card, holds the hashes of the others, so whoever creates it has claimed the number.
        return all(self._create(f"{folder}/{name}", data) for name, data in files.items())

    def overwrite(self, folder: str, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            path = posixpath.join(folder, name)
            try:
                condition = {"IfMatch": self._get(path, 0)[1]}
            except FileNotFoundError:
                condition = {"IfNoneMatch": "*"}
            self._put(path, data, CacheControl="no-cache", **(condition if self._conditional else {}))

    def remove(self, folder: str, files: Iterable[str]) -> None:
        for name in files:
            self._delete(f"{folder}/{name}")

    def update(self, change: Callable[[Index], Index]) -> Index:
        for attempt in range(ATTEMPTS):
            try:
                data, etag = self._get(INDEX, MAX_INDEX_BYTES)
                before, condition = parse_index(data, self.where(INDEX)), {"IfMatch": etag}
            except FileNotFoundError:
                before, condition = None, {"IfNoneMatch": "*"}
            if (after := change(before or Index())) == before:
                return after
            with suppress(Conflict):
                self._put(INDEX, encode(after), CacheControl="no-cache", **(condition if self._conditional else {}))
                return after
            _back_off(attempt)
        raise OutlenError(f"{self.where(INDEX)} kept changing during {ATTEMPTS} attempts to update it. Try again.")

    def _create(self, path: str, data: bytes) -> bool:
        """Whether the file now holds these bytes. Finding them there already is success: that resumes a publish."""
        for attempt in range(ATTEMPTS):
            with suppress(FileNotFoundError):
                return self.read(path, len(data)) == data
            with suppress(Conflict):
                self._put(path, data, **({"IfNoneMatch": "*"} if self._conditional else {}))
                return True
            _back_off(attempt)
        raise OutlenError(f"{self.where(path)} could be neither created nor read. Try again.")

    def _honours_conditions(self) -> bool:
        """Found by experiment, since some stores accept the headers and ignore them."""
        probe = f".outlen-probe-{secrets.token_hex(6)}"

        def accepted(**condition: str) -> bool:
            try:
                self._put(probe, b"probe", **condition)
            except Conflict:
                return False
            return True

        try:
            etag = self._put(probe, b"probe", IfNoneMatch="*")  # a bucket's policy may refuse a write with no condition
            return not accepted(IfNoneMatch="*") and not accepted(IfMatch=f'"{"0" * 32}"') and accepted(IfMatch=etag)
        except _Unsupported:
            return False
        finally:
            with suppress(OutlenError):  # a publisher may not delete
                self._delete(probe)

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError), self._explained(path):
            self._connect().rm_file(f"{self._bucket}/{self._prefix}{path}")

    def _get(self, path: str, limit: int) -> tuple[bytes, str]:
        """The content and its ETag from one request, so that they belong together, and no more than was asked for."""

        async def drain(body: Any) -> bytes:
            data = bytearray()
            try:
                while len(data) <= limit and (chunk := await body.read(limit + 1 - len(data))):
                    data += chunk
            finally:
                body.close()
            return bytes(data)

        with self._explained(path):
            reply = self._connect().call_s3("get_object", Bucket=self._bucket, Key=self._prefix + path)
            return sync(get_loop(), drain, reply["Body"], timeout=DEADLINE_S), reply.get("ETag", "")

    def _put(self, path: str, data: bytes, **headers: str) -> str:
        kind = _TYPES.get(path.rpartition(".")[2], "application/octet-stream")
        with self._explained(path):
            reply = self._connect().call_s3(
                "put_object", Bucket=self._bucket, Key=self._prefix + path, Body=data, ContentType=kind, **headers
            )
        return str(reply.get("ETag", ""))

    def _connect(self) -> Any:
        if self._files is None:
            session = new_session()
            self._files = S3FileSystem(
                session=session,
                anon=sync(get_loop(), session.get_credentials) is None,  # a public bucket needs none
                skip_instance_cache=True,
                use_listings_cache=False,
                config_kwargs={
                    "connect_timeout": 5,
                    "read_timeout": 30,
                    "retries": {"mode": "standard", "total_max_attempts": 2},
                    # Many S3-compatible stores reject the checksums that AWS's client adds. Files have their own.
                    "request_checksum_calculation": "when_required",
                    "response_checksum_validation": "when_required",
                },
            )
            self._files.retries = 1
        return self._files

    @contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # s3fs, botocore and aiohttp each raise their own
            raise self._explain(error, self.where(path)) from error

    def _explain(self, error: Exception, where: str) -> Exception:
        cause = error.__cause__ if isinstance(error.__cause__, boto.ClientError) else error
        if not isinstance(cause, boto.ClientError):
            offline = boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError
            if isinstance(cause, boto.BotoCoreError | ValueError) and not isinstance(cause, offline):
                return OutlenError(f"Cannot use {self.location}: {cause}. {_CREDENTIALS}")
            return Unreachable(f"Cannot reach {where} ({cause}). Check AWS_ENDPOINT_URL and the network.")
        code = cause.response.get("Error", {}).get("Code", "")
        status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code == "NoSuchBucket":
            return OutlenError(f"There is no bucket {self._bucket!r}. Create it, or check AWS_ENDPOINT_URL.")
        if status == 404:
            return FileNotFoundError(2, "No such object", where)
        if status == 412 or code == "ConditionalRequestConflict":
            return Conflict(f"{where} was changed by another writer. Try again.")
        if status == 501 or code == "NotImplemented":
            return _Unsupported(f"The store behind {where} lacks a feature ({cause}). Upgrade it, or use a folder.")
        if status >= 500 or status in (408, 429):
            return Unreachable(f"Cannot reach {where} (HTTP {status}, {code}). Try again later.")
        if code == "AccessDenied" and cause.operation_name == "PutObject":
            return OutlenError(
                f"Writing {where} was refused (HTTP {status}, {code}). The bucket's policy must allow s3:PutObject, "
                f"both with If-None-Match and with If-Match. If it does, check the credentials. {_CREDENTIALS}"
            )
        return OutlenError(f"{where} was refused (HTTP {status}, {code}). {_CREDENTIALS}")


def _back_off(attempt: int) -> None:
    time.sleep(random.uniform(0, min(1.0, 0.02 * 2**attempt)))
