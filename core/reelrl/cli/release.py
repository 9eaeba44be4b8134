"""The `reelrl release` commands pack, publish, fetch, verify and unpack releases."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.options import AsJson, quiet_libraries
from reelrl.errors import InputError, ReelError

app = typer.Typer(
    help="Pack, publish, fetch, verify and unpack a release.", no_args_is_help=True, rich_markup_mode=None
)
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The release's folder.", show_default=False)]
Revision = Annotated[str | None, typer.Option(help="Branch, tag or commit on the Hub.")]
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
    as_json: AsJson = False,
) -> None:
    """Check a release, or any folder that has a SHA256SUMS.

    Example: reelrl release verify dist/release
    """
    from reelrl.cli.display import progress
    from reelrl.data.inventory import check_data
    from reelrl.release.verify import verify

    with progress() as show:
        report = verify(folder, check_data, quick, show)
    if as_json:
        print(json.dumps({"ok": report.ok, **asdict(report)}))
        raise typer.Exit(0 if report.ok else 1)
    for line in report.lines()[:MAX_LINES]:
        print(line)
    if report.not_fetched:
        print(
            f"Pinned or skipped files not here: {len(report.not_fetched):,}. That is not an error; "
            f"`reelrl release fetch --out {folder}` downloads them."
        )
    if not report.ok:
        counts = ", ".join(
            f"{len(getattr(report, kind)):,} {kind}" for kind in ("changed", "missing", "extra", "malformed")
        )
        rest = "; --json lists them all" if len(report.lines()) > MAX_LINES else ""
        raise ReelError(f"{folder} has {counts}{rest}; {report.remedy()}")
    if quick:
        what = "have the listed sizes" if (folder / "RELEASE_FILES.json").exists() else "exist (no sizes are listed)"
        print(f"OK: {report.checked:,} files {what}. --quick checks sizes only: no content was hashed.")
    else:
        print(f"OK: {report.checked:,} files match their digests. That proves integrity, not authorship.")


@app.command()
def unpack(folder: Folder, out: Annotated[Path, typer.Option(help="The working tree; it may be DIR itself.")]) -> None:
    """Verify a release, then extract it. Your changes are never overwritten.

    Example: reelrl release unpack download --out work
    """
    from reelrl.cli.display import progress
    from reelrl.data.inventory import check_data
    from reelrl.release.unpack import unpack

    with progress() as show:
        added = unpack(folder, out, check_data, show)
    print(f"Wrote {added:,} files in {out}. Next: python3 {out / 'tools/apply_fixes.py'}")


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
    public: Annotated[bool, typer.Option("--public", help="If the repository is new, make it public.")] = False,
) -> None:
    """Verify a release, then upload what the Hub lacks. The same command again resumes.

    Example: reelrl release publish dist/release my-team/my-release
    """
    quiet_libraries()
    from reelrl.cli.display import progress
    from reelrl.data.inventory import check_data
    from reelrl.release.publish import publish

    with progress() as show:
        commit, sent = publish(folder, repo, public, check_data, show)
    print(f"Sent {sent:,} files. Recipients run: reelrl release fetch {repo} --revision {commit} --out DIR")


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
