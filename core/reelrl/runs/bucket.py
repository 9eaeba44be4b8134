"""A folder in an S3 or R2 bucket. Only reading an object back counts as checking it: its ETag is no digest."""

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

PART_BYTES, MOST_PARTS, BLOCK = 64 << 20, 10_000, 1 << 20


class Bucket:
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
        with self._explained():
            self._client = boto3.Session().client(
                "s3", endpoint_url=mirror.endpoint, region_name="auto" if is_r2 else None, config=config
            )

    def put(self, name: str, file: BinaryIO, expected: str | None = None) -> None:
        """`expected` is its digest, if that is known. An object that reads back otherwise is removed."""
        from boto3.s3.transfer import TransferConfig

        expected = expected or hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        part = max(PART_BYTES, -(-file.seek(0, os.SEEK_END) // MOST_PARTS))  # R2 wants all but the last equal
        file.seek(0)
        with self._explained():
            config = TransferConfig(multipart_threshold=part, multipart_chunksize=part, max_concurrency=4)
            self._client.upload_fileobj(
                file, self._name, self._key(name), {"Metadata": {"sha256": expected}}, Config=config
            )
        if self._read(name) != (expected, expected):
            self.remove(name)
            raise ReelError(f"{self.url}/{name} read back with another digest")

    def get(self, name: str, path: Path) -> str:
        """Returns its digest."""
        with atomic(path) as scratch, scratch.open("wb") as file:
            found, expected = self._read(name, file)
            if expected not in (None, found):
                raise Damaged(f"{self.url}/{name} is damaged")
        return found

    def names(self) -> list[str]:
        with self._explained():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._key(""))
            return [item["Key"].removeprefix(self._key("")) for page in pages for item in page.get("Contents", ())]

    def remove(self, name: str) -> None:
        with self._explained():
            self._client.delete_object(Bucket=self._name, Key=self._key(name))

    def probe(self) -> None:
        self.put(name := f".probe-{uuid.uuid4().hex}", BytesIO(b"reelrl"))
        self.remove(name)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def _read(self, name: str, into: BinaryIO | None = None) -> tuple[str, str | None]:
        """The digest of its bytes, and the one that it was stored with."""
        digest = hashlib.sha256()
        with self._explained():
            found = self._client.get_object(Bucket=self._name, Key=self._key(name))
            for block in found["Body"].iter_chunks(BLOCK):
                digest.update(block)
                if into:
                    into.write(block)
        return digest.hexdigest(), {key.lower(): value for key, value in found["Metadata"].items()}.get("sha256")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            raise ReelError(
                f"{self.url} can't be used ({brief(error)}); check mirror.url, mirror.endpoint, AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY"
            ) from error


class Damaged(ReelError):
    """An object is not what was stored."""
