"""The commands `verdict`, `report`, `bundle`, `reproduce` and `backfill` work on recorded runs."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reelrl.cli.display import echo
from reelrl.cli.options import AsJson, print_json, quiet_libraries
from reelrl.errors import InputError
from reelrl.output_lock import LOCK, exclusively, writing_in

if TYPE_CHECKING:
    from reelrl.evidence.criteria import Criteria
    from reelrl.evidence.recorded import Arm

Runs = Annotated[
    list[Path], typer.Argument(metavar="RUN", help="Run folders; the first is the control.", show_default=False)
]
CriteriaFile = Annotated[
    Path | None, typer.Option("--criteria", metavar="FILE", help="YAML that changes the defaults.")
]


def _read(runs: list[Path], criteria: Path | None) -> "tuple[list[Arm], Criteria]":
    from reelrl.cli.display import note
    from reelrl.evidence.criteria import Criteria
    from reelrl.evidence.recorded import read_arms

    arms = read_arms(runs)
    for run in (run for arm in arms for run in arm.runs if not run.metrics):
        note(f"warning: {run.why_empty}, so it counts as not run")
    return arms, Criteria.read(criteria) if criteria else Criteria()


def verdict(
    runs: Runs,
    criteria: CriteriaFile = None,
    out: Annotated[Path, typer.Option(help="Folder for verdict.md and verdict.json.", file_okay=False)] = Path(),
    as_json: AsJson = False,
) -> None:
    """Judge runs against a control: PASS, FAIL or INCONCLUSIVE. Only PASS exits with 0.

    Example: reelrl verdict runs/reelrl/1_dense runs/reelrl/2_powersgd
    """
    from reelrl.evidence.verdict import judge
    from reelrl.evidence.verdict_text import markdown, overview
    from reelrl.files import write_json, write_text

    found = judge(*_read(runs, criteria))
    with writing_in(out):
        write_json(out / "verdict.json", found.as_json())
        write_text(out / "verdict.md", markdown(found))
    if as_json:
        print_json(found.as_json())
    else:
        echo(overview(found), f"Each criterion is in {out / 'verdict.md'}", sep="\n\n")
    raise typer.Exit(found.verdict != "PASS")


def report(
    runs: Runs,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The file to write.", dir_okay=False)] = Path(
        "report.html"
    ),
    criteria: CriteriaFile = None,
    questions: Annotated[int, typer.Option(min=0, help="Number of questions to show with their replies.")] = 24,
) -> None:
    """Write one HTML file with the verdict, the curves, and replies before and after. Runs may still be going.

    Example: reelrl report runs/reelrl/1_dense runs/reelrl/2_powersgd --out report.html
    """
    from reelrl.cli.display import progress
    from reelrl.evidence.report import report
    from reelrl.evidence.verdict import judge
    from reelrl.files import write_text

    with progress():
        arms, asked = _read(runs, criteria)
        write_text(out, report(arms, judge(arms, asked), questions))
    print(f"The report is {out}")


def bundle(
    runs: Runs,
    criteria: CriteriaFile = None,
    out: Annotated[
        Path, typer.Option(help="A folder at the top of the source. `release pack` takes evidence/.", file_okay=False)
    ] = Path("evidence"),
    checkpoints: Annotated[
        list[int] | None, typer.Option("--checkpoint", metavar="STEP", help="Also ship this checkpoint, for audits.")
    ] = None,
) -> None:
    """Gather runs' metrics, traces, verdict and report, for a release to carry.

    Example: reelrl bundle runs/reelrl/1_dense runs/reelrl/2_powersgd
    """
    from reelrl.cli.display import progress
    from reelrl.evidence.bundle import write_bundle

    with progress():
        index = write_bundle(*_read(runs, criteria), out, checkpoints or ())
    print(f"Bundled {', '.join(index['runs'])} in {out}. The verdict is {index['verdict']}.")


def reproduce(
    release: Annotated[
        str, typer.Argument(help="A packed release's folder, or its name on the Hub.", show_default=False)
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Overrides for each run.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The working tree.", file_okay=False)] = Path("reproduced"),
    chosen: Annotated[list[str] | None, typer.Option("--run", metavar="NAME", help="Only this recorded run.")] = None,
    audited: Annotated[
        str | None, typer.Option("--steps", metavar="A:B", help="Replay only steps A to B, from a checkpoint.")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="PUBLIC.pem", help="Require a signature by this key.")] = None,
    own_python: Annotated[bool, typer.Option("--this-python", help="Don't restore the release's environment.")] = False,
    tests: Annotated[bool, typer.Option(help="Run the release's tests first.")] = True,
    yes: Annotated[bool, typer.Option("--yes", help="Run the release's code without asking.")] = False,
    as_json: AsJson = False,
) -> None:
    """Repeat a release's recorded runs, and compare. The same command again resumes.

    Example: reelrl reproduce my-team/my-release --run 1_dense
    """
    quiet_libraries()
    from reelrl.cli.display import note, progress
    from reelrl.evidence.audit import parse_steps
    from reelrl.evidence.reproduction import Reproduction

    wanted = None if audited is None else parse_steps(audited)
    # The steps take the folder's usual lock themselves.
    with exclusively(out, out / f".reproduce{LOCK}"), progress() as show:
        reproduction = Reproduction(release, out, show, key)
        steps = reproduction.plan(chosen or [], arguments or [], own_python, tests, wanted)
        for audit in reproduction.audits.values():
            note(audit.describe())
        note(f"This runs the release's own code, with your rights, in {reproduction.work}:")
        note("\n".join(f"  {step}" if str(step).isprintable() else f"  {str(step)!r}" for step in steps))
        if not yes and not (sys.stdin.isatty() and typer.confirm("Run it?", err=True)):
            raise InputError("none of it was run; if you trust its author, answer yes, or add --yes")
        found = reproduction.run(steps)
    result = max(
        (each.result for each in found), key=["identical", "within rounding", "within noise", "different"].index
    )
    if as_json:
        print_json({"result": result, "runs": list(map(asdict, found))})
    for each in () if as_json else found:
        environment = [f"environment: {change}" for change in each.environment] or ["the environment is the same"]
        echo(f"{each.name}: {each.result}", *each.details, *environment, sep="\n  ")
    raise typer.Exit(result == "different")


def backfill(
    run: Annotated[Path, typer.Argument(help="A run's folder.", show_default=False)],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Such as run.trackers=wandb.")
    ] = None,
) -> None:
    """Upload whatever a run's trackers and its mirror have missed.

    Example: reelrl backfill runs/reelrl/1_dense run.trackers=tensorboard
    """
    from reelrl.cli.display import progress
    from reelrl.config import load_settings
    from reelrl.runs.folder import RunFolder
    from reelrl.runs.uploads import backfill

    if not (run / "config.yaml").is_file() or not (history := RunFolder(run).metrics()):
        raise InputError(f"{run} lacks config.yaml, or a step in metrics.jsonl; give a run's folder")
    with progress():
        settings = load_settings([str(run / "config.yaml"), *(arguments or [])], allow_masks=True)
        titles = backfill(RunFolder(run), settings)
    print(f"Up to date at step {history[-1]['step']}: {', '.join(titles)}.")
