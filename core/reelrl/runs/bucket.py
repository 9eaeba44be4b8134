"""Read and write objects in an S3 or R2 bucket. Uploads are verified by reading them back, as an ETag is no digest."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from reelrl.config import Settings
from reelrl.errors import ReelError, brief, require_extra
from reelrl.files import atomic

PART_BYTES, MAX_PARTS, BLOCK = 64 << 20, 10_000, 1 << 20


class Bucket:
    """A Bucket gives access to one run's objects, which lie under `<mirror.url>/<project>/<experiment>`."""

    def __init__(self, settings: Settings) -> None:
        require_extra("mirror", "mirror.url", "boto3")
        import boto3
        from botocore.config import Config

        mirror, run = settings.mirror, settings.run
        self.url = f"{mirror.url}/{run.project}/{run.experiment}"
        self._name, _, self._prefix = self.url.removeprefix("s3://").partition("/")
        is_r2 = ".r2.cloudflarestorage.com" in (mirror.endpoint or os.environ.get("AWS_ENDPOINT_URL", ""))
        config = Config(
            connect_timeout=10,
            retries={"mode": "standard", "total_max_attempts": 3},
            request_checksum_calculation="when_required",  # R2 refuses some of the others
            response_checksum_validation="when_required",
        )
        with self._translate_errors():
            self._client = boto3.Session().client(
                "s3", endpoint_url=mirror.endpoint, region_name="auto" if is_r2 else None, config=config
            )

    def put(self, name: str, file: BinaryIO, expected: str | None = None) -> None:
        """Upload a file and read it back. If its SHA-256 differs, delete the object and raise.

        `expected` is the file's SHA-256, if the caller knows it already.
        """
        from boto3.s3.transfer import TransferConfig

        expected = expected or hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        part = max(PART_BYTES, -(-file.seek(0, os.SEEK_END) // MAX_PARTS))  # R2 wants all but the last equal
        file.seek(0)
        with self._translate_errors():
            config = TransferConfig(multipart_threshold=part, multipart_chunksize=part, max_concurrency=4)
            self._client.upload_fileobj(
                file, self._name, self._key(name), {"Metadata": {"sha256": expected}}, Config=config
            )
        if self._read(name) != (expected, expected):
            self.remove(name)
            raise ReelError(f"{self.url}/{name} read back with another digest")

    def get(self, name: str, path: Path) -> str:
        """Download an object to `path` and return its SHA-256. Raise CorruptObject if its content has changed."""
        with atomic(path) as scratch, scratch.open("wb") as file:
            found, expected = self._read(name, file)
            if expected not in (None, found):
                raise CorruptObject(f"{self.url}/{name} is damaged")
        return found

    def names(self) -> list[str]:
        """List the run's objects, relative to its prefix."""
        with self._translate_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._key(""))
            return [item["Key"].removeprefix(self._key("")) for page in pages for item in page.get("Contents", ())]

    def remove(self, name: str) -> None:
        with self._translate_errors():
            self._client.delete_object(Bucket=self._name, Key=self._key(name))

    def probe(self) -> None:
        """Check the address and the credentials by writing, reading and deleting a small object."""
        self.put(name := f".probe-{uuid.uuid4().hex}", BytesIO(b"reelrl"))
        self.remove(name)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def _read(self, name: str, into: BinaryIO | None = None) -> tuple[str, str | None]:
        """Return the SHA-256 of the object's bytes, and the one recorded in its metadata."""
        digest = hashlib.sha256()
        with self._translate_errors():
            found = self._client.get_object(Bucket=self._name, Key=self._key(name))
            for block in found["Body"].iter_chunks(BLOCK):
                digest.update(block)
                if into:
                    into.write(block)
        return digest.hexdigest(), {key.lower(): value for key, value in found["Metadata"].items()}.get("sha256")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            raise ReelError(
                f"{self.url} can't be used ({brief(error)}); check mirror.url, mirror.endpoint, AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY"
            ) from error


class CorruptObject(ReelError):
    """An object's content does not match the digest that it was uploaded with."""
