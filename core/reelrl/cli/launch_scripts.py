"""The commands `from-verl` and `from-easyr1` translate another trainer's launch script into settings."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.options import AsJson, print_json
from reelrl.errors import InputError, count
from reelrl.launch_scripts.shell.command import EASYR1, VERL, Entrypoint

More = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[key=value ...]", help="Further overrides, in the script's keys. Other words are its $1, $2, ..."
    ),
]
Run = Annotated[
    bool,
    typer.Option(
        "--run",
        help="Let bash run the script up to the trainer's command, with stand-ins for python, ray, uv, torchrun and "
        "others. Its remaining commands really run, so use this only for a script that you trust.",
    ),
]
Drop = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="Leave out a key, a section or a glob, as '~KEY' does. It may be repeated."),
]


def from_verl(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A script or a log; - for standard input.")] = "-",
    more: More = None,
    run: Run = False,
    drop: Drop = None,
    as_json: AsJson = False,
) -> None:
    """Turn a verl launch script into settings, and report the outcome for each key.

    Example: reelrl from-verl run_grpo.sh > mine.yaml
    """
    _convert(VERL, file, more or [], run, drop or [], as_json)


def from_easyr1(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A script, a log or a config.yaml; - for standard input.")
    ] = "-",
    more: More = None,
    run: Run = False,
    drop: Drop = None,
    as_json: AsJson = False,
) -> None:
    """Turn an EasyR1 launch script or config into settings, and report the outcome for each key.

    Example: reelrl from-easyr1 examples/qwen2_5_vl_7b_geo3k_grpo.sh > mine.yaml
    """
    _convert(EASYR1, file, more or [], run, drop or [], as_json)


def _convert(entrypoint: Entrypoint, file: str, more: list[str], run: bool, drop: list[str], as_json: bool) -> None:
    from reelrl.cli.display import note, progress
    from reelrl.launch_scripts.convert import convert
    from reelrl.launch_scripts.text import as_yaml, settings_of

    name, path = ("standard input", None) if file == "-" else (file, Path(file))
    if not path and sys.stdin.isatty():
        note("Paste the command, and end it with Ctrl-D.")
    try:
        content = path.read_bytes() if path else sys.stdin.buffer.read()
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}; give one of {entrypoint.trainer}'s launch scripts") from error
    try:
        with progress():
            translation = convert(content, path, entrypoint, [*more, *(f"~{key}" for key in drop)], run)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    unsupported = translation.unsupported
    refusal = f"{name} has {count(len(unsupported), 'key')} that can't be kept as given; "
    if not run and any(map(translation.why_unknown, unsupported)):
        refusal += "add --run to let bash work out the values that depend on running it, or "
    refusal += "change each by a key=value after the file's name, or leave it out with --drop KEY"
    if as_json:
        keys = {"ignored": translation.ignored, "unsupported": unsupported}
        if_any = {"dropped": translation.dropped, "error": refusal if unsupported else None}
        print_json({"settings": settings_of(translation), **keys, **{k: v for k, v in if_any.items() if v}})
    for key, reason in unsupported.items():
        note(f"unsupported: {key}: {reason}")
    if unsupported:
        note(f"error: {refusal}")  # not raised, since --json has printed its one object
        raise typer.Exit(InputError.exit_code)
    if not as_json:
        print(as_yaml(translation), end="")
    for text in translation.notes:
        note(f"note: {text}")
    ignored, dropped = len(translation.ignored), len(translation.dropped)
    note(
        f"{len(translation.given) - ignored} translated, and {ignored} without effect"
        + f"; {dropped} dropped" * bool(dropped)
    )
