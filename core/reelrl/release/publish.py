"""Upload a packed release in several commits. The manifests go last, once every file that they list is there."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile

from reelrl.errors import InputError, ReelError
from reelrl.release.hub import Repository, hub_errors, is_same, with_retries
from reelrl.release.listing import CORE, MANIFESTS
from reelrl.release.manifests import own_listing
from reelrl.release.sums import SIGNATURE, SUMS, parse_sums
from reelrl.release.verify import DataCheck, verify
from reelrl.types import ShowProgress, no_progress

COMMIT_FILES = 100  # the most files that the Hub recommends for one commit
log = logging.getLogger(__name__)


def publish(
    root: Path,
    name: str,
    public: bool = False,
    check_data: DataCheck | None = None,
    show: ShowProgress = no_progress,
    confirm: Callable[[str], bool] = lambda question: True,
) -> tuple[str, int]:
    """Upload the files that the Hub lacks, and return the final commit and the number of files uploaded."""
    report = verify(root, check_data, show=show)
    report.require(root, "run `reelrl release verify` for the list")
    if not (listing := own_listing(root)) or not listing.is_packed:
        raise InputError(f"{root} lists no {CORE}; publish the folder that `reelrl release pack` wrote")
    if absent := [entry.path for entry in listing.carried if entry.path in report.not_fetched]:
        raise InputError(f"{root} was fetched without {absent[0]}; fetch all of it first")
    digests: dict[str, str | None] = {entry.path: entry.sha256 for entry in listing.carried}
    last = [*(path.name for path in sorted(root.glob(f"{SUMS}.*"))), *MANIFESTS]  # with their signatures
    with hub_errors(name):
        with_retries(lambda: HfApi().create_repo(name, repo_type="dataset", private=not public, exist_ok=True))
        repository = Repository.resolve(name, "dataset", None)
        if repository.is_public and not public:
            log.warning(f"{name} exists and is public, so anyone can read the release; --public says that you know")
            if not confirm("Publish it there?"):
                raise InputError("nothing was uploaded; choose another repository, or make that one private")
        remote = repository.files()
        if SIGNATURE in remote and not (root / SIGNATURE).exists() and not is_same(remote.get(SUMS), root / SUMS):
            raise InputError(
                f"{name} is signed, and its signature would no longer match; run: reelrl release sign {root} --key KEY"
            )
        before = _listed_before(repository, remote)
        lost = sorted(path for path in before.keys() - digests.keys() if path.endswith("/fix.json"))
        if lost and before.get(CORE) == digests[CORE]:
            raise InputError(f"{name} has {lost[0]}, and {root} does not; fetch it first, so that no fix is withdrawn")
        needed = _missing_files(repository, root, digests)
        for start in range(0, len(needed), COMMIT_FILES):
            show("publishing", start, len(needed))
            with_retries(partial(_commit, name, root, needed[start : start + COMMIT_FILES], [], "Add release files"))
        show("publishing", len(needed), len(needed))
        repository = Repository.resolve(name, "dataset", None)
        if wrong := _missing_files(repository, root, digests):
            raise ReelError(
                f"the Hub did not store {wrong[0]} as it was sent, so no manifest was uploaded; run this again"
            )
        if closing := _missing_files(repository, root, dict.fromkeys(last)):
            dropped = sorted(before.keys() - digests.keys() - {*last})
            commit = with_retries(partial(_commit, name, root, closing, dropped, f"Publish {listing.name}"))
            return commit, len(needed) + len(closing)
    return repository.commit, len(needed)


def _missing_files(repository: Repository, root: Path, digests: dict[str, str | None]) -> list[str]:
    remote = repository.files()
    return [path for path, digest in digests.items() if not is_same(remote.get(path), root / path, digest)]


def _listed_before(repository: Repository, remote: dict[str, RepoFile]) -> dict[str, str]:
    """Return the digests of the release that is being replaced. Other files in the repository are left alone."""
    if SUMS not in remote:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        listed = parse_sums(repository.download(SUMS, Path(folder)).read_bytes()).digests
    return {path: digest for path, digest in listed.items() if path in remote}


def _commit(name: str, root: Path, added: list[str], dropped: list[str], message: str) -> str:
    operations: list[CommitOperation] = [CommitOperationAdd(path, root / path) for path in added]
    operations += map(CommitOperationDelete, dropped)
    return HfApi().create_commit(name, operations, commit_message=message, repo_type="dataset").oid
