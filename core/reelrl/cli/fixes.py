"""The `reelrl fixes` commands record and apply fixes to a release's source."""

from pathlib import Path
from typing import Annotated

import typer

from reelrl.release import apply_fixes

app = typer.Typer(help="Record and apply fixes to a release's source.", no_args_is_help=True, rich_markup_mode=None)
Root = Annotated[Path, typer.Option(help="The source tree.")]
Series = Annotated[Path | None, typer.Option(help="The folder of fixes; by default fixes/ in the tree.")]


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="ID", help="Such as 001-context-guard.", show_default=False)],
    before: Annotated[Path, typer.Option(help="The source without the fix.")],
    after: Annotated[Path, typer.Option(help="The source with it. Its .fixes.json records the fix.")],
    fixes: Annotated[Path, typer.Option(help="The folder of fixes.", file_okay=False)] = Path("fixes"),
    description: Annotated[str, typer.Option(help="What was wrong, in a sentence.")] = "",
    evidence: Annotated[list[Path] | None, typer.Option(help="A file that shows it, such as a log.")] = None,
    test: Annotated[
        list[str] | None, typer.Option(help="A test of it; by default the test files that it changes.")
    ] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Record changes only here.")] = None,
    optional: Annotated[bool, typer.Option("--optional", help="Apply it only when asked for.")] = False,
    base: Annotated[str | None, typer.Option(metavar="COMMIT", help="Record where the series starts.")] = None,
) -> None:
    """Record the difference between two trees as the series' next fix.

    Example: reelrl fixes new 001-context --before old --after . --description "Guards the context."
    """
    from reelrl.cli.display import progress
    from reelrl.release.fixes import new_fix

    with progress():
        paths = new_fix(
            name,
            before,
            after,
            fixes,
            description=description,
            evidence=evidence or (),
            tests=test or (),
            only=only or (),
            optional=optional,
            base=base,
        )
    print(*paths, f"Recorded in {fixes / name}; read {fixes / name / 'fix.diff'} before you publish it.", sep="\n")


@app.command()
def status(root: Root = Path(), fixes: Series = None) -> None:
    """Show which fixes are included, and whether the rest would apply. Writes nothing.

    Example: reelrl fixes status
    """
    apply_fixes.run(root, fixes or root / "fixes", check=True)


@app.command()
def apply(
    root: Root = Path(),
    fixes: Series = None,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; only say what would happen.")] = False,
    revert: Annotated[bool, typer.Option("--revert", help="Revert the newest fix.")] = False,
    chosen: Annotated[list[str] | None, typer.Option("--with", metavar="ID", help="Also this optional fix.")] = None,
    merged: Annotated[list[str] | None, typer.Option(metavar="ID", help="Record a merge made by hand.")] = None,
    test: Annotated[bool, typer.Option("--test", help="Then run the included fixes' tests, with pytest.")] = False,
) -> None:
    """Apply all the fixes or none, as tools/apply_fixes.py does.

    Example: reelrl fixes apply
    """
    if test and (check or revert):
        raise apply_fixes.BadInput("--test goes with neither --check nor --revert")
    apply_fixes.run(root, fixes or root / "fixes", check, revert, chosen or (), merged or ())
    if test:
        apply_fixes.run_tests(root, fixes or root / "fixes")
