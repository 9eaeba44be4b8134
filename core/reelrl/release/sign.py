"""Sign a release, after making sure that its SHA256SUMS vouches for every file in it."""

from pathlib import Path

from reelrl.errors import InputError
from reelrl.files import atomic, file_digests
from reelrl.output_lock import writing_in
from reelrl.release.listing import LISTING
from reelrl.release.signing import read_private_key, write_signature
from reelrl.release.sums import SUMS, format_sums, parse_sums
from reelrl.release.verify import DataCheck, verify
from reelrl.types import ShowProgress


def sign(root: Path, private_key: Path, check_data: DataCheck | None, show: ShowProgress) -> list[str]:
    """Verify the folder, and sign it. Return the paths that had to be added to SHA256SUMS for that."""
    key = read_private_key(private_key)
    with writing_in(root):
        report = verify(root, check_data, show=show)
        report.require(root, "run `reelrl release verify` for the list")
        if private_key.resolve().is_relative_to(root.resolve()) and report.is_foreign:
            raise InputError(f"--key {private_key} lies in the release, and would be published; move it out")
        digests = parse_sums((root / SUMS).read_bytes()).digests
        added = [*report.unvouched, *[LISTING] * ((root / LISTING).is_file() and LISTING not in digests)]
        if added:
            digests.pop(SUMS, None)
            digests |= zip(added, file_digests(root / path for path in added), strict=True)
            with atomic(root / SUMS) as scratch:
                scratch.write_bytes(format_sums(digests))
        write_signature(root, key)
    return added
