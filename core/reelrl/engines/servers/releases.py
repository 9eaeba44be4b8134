"""Compare an engine's version with the releases that reelrl's requests are known to fit."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version


@dataclass(frozen=True)
class Releases:
    """Releases are the versions of an engine that have been checked, from `oldest` to `newest`."""

    title: str
    oldest: str
    newest: str
    fails_below: str  # versions between this and `oldest` may work

    def refusal(self, version: str) -> str | None:
        """Return why this version can't be used, and the remedy, or None if it may work."""
        if (release := _release(version)) and release < Version(self.fails_below):
            return (
                f"{self.title} {version}, which lacks routes or fields that reelrl needs; "
                f"install a version from {self.oldest} to {self.newest}"
            )
        return None

    def warning(self, version: str) -> str | None:
        """Return a warning if this version is not among those that have been checked, or else None."""
        if (release := _release(version)) and Version(self.oldest) <= release <= Version(self.newest):
            return None
        return (
            f"{self.title} {version} is not among the versions that reelrl has been checked against "
            f"({self.oldest} to {self.newest}); try it with `reelrl preflight --smoke` first"
        )


def _release(version: str) -> Version | None:
    """Return the release that a version belongs to, or None for a build from source that names none."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    return None if parsed.is_devrelease and parsed.release < (0, 2) else Version(parsed.base_version)
