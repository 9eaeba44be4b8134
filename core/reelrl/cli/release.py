"""The `reelrl release` commands pack, sign, publish, fetch, verify and unpack releases."""

import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.options import AsJson, quiet_libraries
from reelrl.errors import InputError, ReelError

app = typer.Typer(
    help="Pack, sign, publish, fetch, verify and unpack a release.", no_args_is_help=True, rich_markup_mode=None
)
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The release's folder.", show_default=False)]
Revision = Annotated[str | None, typer.Option(help="Branch, tag or commit on the Hub.")]
PublicKey = Annotated[Path | None, typer.Option(metavar="PUBLIC.pem", help="Require a signature by this key.")]
MAX_LINES = 200


@app.command()
def pack(
    source: Annotated[Path, typer.Argument(help="A trainer's folder, or the release.yaml in it.", show_default=False)],
    out: Annotated[Path, typer.Option(help="Folder for the release.")],
    ref: Annotated[str | None, typer.Option(metavar="COMMIT", help="Pack this commit, with the current fixes.")] = None,
    wheels: Annotated[bool, typer.Option("--wheels", help="Put each environment's wheels in its archive.")] = False,
) -> None:
    """Pack source, data, checkpoints, commands and fixes.

    Example: reelrl release pack . --out dist/release
    """
    from rich.filesize import decimal

    from reelrl.cli.display import progress
    from reelrl.data.inventory import check_data, select_data
    from reelrl.files import file_digest
    from reelrl.release.pack import pack

    with progress() as show:
        listing = pack(source, out, ref=ref, wheels=wheels, select_data=select_data, check_data=check_data, show=show)
    print(f"Packed {len(listing.carried):,} files, {decimal(sum(entry.size for entry in listing.carried))}, in {out}")
    print(f"Its SHA256SUMS has the digest {file_digest(out / 'SHA256SUMS')}")


@app.command()
def verify(
    folder: Folder = Path(),
    quick: Annotated[bool, typer.Option("--quick", help="Check sizes only, and not content.")] = False,
    key: PublicKey = None,
    as_json: AsJson = False,
) -> None:
    """Check a release, or any folder that has a SHA256SUMS.

    Example: reelrl release verify dist/release
    """
    from reelrl.cli.display import echo, progress
    from reelrl.data.inventory import check_data
    from reelrl.release.unpack_foreign import listed
    from reelrl.release.verify import verify

    if quick and key:
        raise InputError("--quick hashes nothing, so a signature would prove nothing; leave one of the two out")
    with progress() as show:
        report = verify(folder, check_data, quick, show, key=key)
    if as_json:
        print(json.dumps({"ok": report.ok, **asdict(report)}))
        raise typer.Exit(0 if report.ok else 1)
    for line in report.lines()[:MAX_LINES]:
        echo(line)
    for line in [] if key else listed("Note: no digest vouches for these files:", report.unvouched):
        echo(line)
    if report.not_fetched:
        print(
            f"Pinned or skipped files not here: {len(report.not_fetched):,}. That is not an error; "
            f"`reelrl release fetch --out {folder}` downloads them."
        )
    for line in listed("These signed files are absent, and were not checked:", report.not_fetched) if key else []:
        echo(line)
    if report.signature_problems:
        raise ReelError(f"{folder} is not proved to come from the owner of {key}; {report.remedy()}")
    if not report.ok:
        counts = ", ".join(
            f"{len(getattr(report, kind)):,} {kind}" for kind in ("changed", "missing", "extra", "malformed")
        )
        rest = "; --json lists them all" if len(report.lines()) > MAX_LINES else ""
        raise ReelError(f"{folder} has {counts}{rest}; {report.remedy()}")
    if quick:
        what = (
            "exist, with any size that is listed"
            if (folder / "RELEASE_FILES.json").exists()
            else "exist (no sizes are listed)"
        )
        print(f"OK: {report.checked:,} files {what}. --quick checks sizes only: no content was hashed.")
    elif key:
        print(f"OK: {report.checked:,} files match their digests, which the owner of {key} has signed.")
    else:
        hint = " It has a signature, which --key checks." * (folder / "SHA256SUMS.sig").exists()
        print(f"OK: {report.checked:,} files match their digests. That proves integrity, not authorship.{hint}")


@app.command()
def sign(
    folder: Folder,
    key: Annotated[Path, typer.Option(metavar="PRIVATE.pem", help="An elliptic-curve key.", show_default=False)],
) -> None:
    """Verify a release, then sign its SHA256SUMS. Sign again after each new fix.

    Example: reelrl release sign dist/release --key private.pem
    """
    from reelrl.cli.display import echo, progress
    from reelrl.data.inventory import check_data
    from reelrl.release.sign import sign
    from reelrl.release.unpack_foreign import listed

    with progress() as show:
        added = sign(folder, key, check_data, show)
    echo(
        *listed("Added to SHA256SUMS, so that the signature covers them:", added),
        f"Wrote {folder / 'SHA256SUMS.sig'}. Give recipients the public key by another way than the release.",
    )


@app.command()
def unpack(
    folder: Folder,
    out: Annotated[Path, typer.Option(help="The working tree; it may be DIR itself.")],
    key: PublicKey = None,
    max_gb: Annotated[
        float | None, typer.Option(min=1e-6, help="The most that others' archives may unpack to; 20 times their size.")
    ] = None,
) -> None:
    """Verify a release, ours or anyone's, then extract it. Your changes are never overwritten.

    Example: reelrl release unpack download --out work
    """
    from reelrl.cli.display import echo, progress
    from reelrl.data.inventory import check_data
    from reelrl.release.unpack import unpack

    with progress() as show:
        found = unpack(folder, out, check_data, show, key, round(max_gb * 1e9) if max_gb else None)
    steps = "\n".join(found.next_steps)
    following = f" Next:{chr(10) if len(found.next_steps) > 1 else ' '}{steps}" if steps else ""
    echo(*found.notes, f"Wrote {found.written:,} files in {out}.{following}")


@app.command()
def fetch(
    out: Annotated[Path, typer.Option(help="Folder for the release.", file_okay=False)],
    repo: Annotated[
        str | None, typer.Argument(help="owner/name on the Hub. Without it, only what --out pins is fetched.")
    ] = None,
    revision: Revision = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help="Leave out videos, checkpoints, data, environments or a glob."),
    ] = None,
) -> None:
    """Download a release and the files that it pins, hashing each. The same command again resumes.

    Example: reelrl release fetch my-team/my-release --out download --skip videos
    """
    quiet_libraries()
    from reelrl.cli.display import progress
    from reelrl.release.fetch import fetch

    if repo and (Path(repo) / "RELEASE_FILES.json").is_file() and Path(repo).resolve() != out.resolve():
        raise InputError(f"{repo} is a folder here; to download what it pins, run: reelrl release fetch --out {repo}")
    with progress() as show:
        result = fetch(
            None if repo and Path(repo).resolve() == out.resolve() else repo, out, revision, skip or (), show
        )
    origin = f" from commit {result.commit}" if result.commit else ""
    print(
        f"Files{origin}: {result.downloaded:,} fetched, {result.cached:,} already here, {result.left_out:,} left out."
    )


@app.command()
def publish(
    folder: Folder,
    repo: Annotated[str, typer.Argument(help="owner/name of a data set on the Hub.", show_default=False)],
    public: Annotated[
        bool, typer.Option("--public", help="Make a new repository public, or accept that it is.")
    ] = False,
) -> None:
    """Verify a release, then upload what the Hub lacks. The same command again resumes.

    Example: reelrl release publish dist/release my-team/my-release
    """
    quiet_libraries()
    from reelrl.cli.display import progress
    from reelrl.data.inventory import check_data
    from reelrl.release.publish import publish

    with progress() as show:
        commit, sent = publish(folder, repo, public, check_data, show, _confirm)
    print(f"Sent {sent:,} files. Recipients run: reelrl release fetch {repo} --revision {commit} --out DIR")


def _confirm(question: str) -> bool:
    """Ask on a terminal. Elsewhere the warning before the question has to do."""
    return not sys.stdin.isatty() or typer.confirm(question, err=True)


@app.command()
def refresh(folder: Folder = Path()) -> None:
    """Rewrite the manifests: a source tree's for its payload, a packed release's for its fixes.

    Example: reelrl release refresh dist/release
    """
    from reelrl.data.inventory import select_data
    from reelrl.release.pack import refresh

    print(f"Listed {len(refresh(folder, select_data).carried):,} files in {folder / 'SHA256SUMS'}")


@app.command()
def pin(
    repo: Annotated[str, typer.Argument(help="owner/name of a model on the Hub.", show_default=False)],
    out: Annotated[Path, typer.Option(help="The file to name under `pinned` in release.yaml.", dir_okay=False)],
    revision: Revision = None,
) -> None:
    """Record a model's commit and digests, so that a release can name it without including it.

    Example: reelrl release pin Qwen/Qwen3-VL-8B-Instruct --out pinned.json
    """
    quiet_libraries()
    from reelrl.release.fetch import pin
    from reelrl.release.pins import MODEL_FILES

    with tempfile.TemporaryDirectory() as scratch:
        listing = pin(repo, revision, MODEL_FILES, Path(scratch))
    listing.write(out)
    print(f"Pinned {len(listing.files)} files in {out}")
