"""Read a task's Dockerfile into the steps that a sandbox can take without an image, and notes on the rest."""

import json
import posixpath
import re
import shlex
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from reelrl.envs.sandbox.bubblewrap import ENVIRONMENT, OWN
from reelrl.errors import InputError, brief, printable

_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_WORD = re.compile(rf"(?:{_QUOTED}|\S)+")
_HEREDOC = re.compile(rf"""(?<!<)<<(-?)(["']?)([A-Za-z_]\w*)\2|{_QUOTED}""")
_VARIABLE = r"\$(?:(?P<name>\w+)|\{(?P<braced>\w+)(?::?(?P<operator>[-+])(?P<word>[^}]*))?\})"
_COMMAND = re.compile(rf"(?:{_QUOTED}|\$\([^()]*\)|[<>]&|&>|(?!\|\|)[^;&()\n])+")  # with the rest of its pipeline
_COMMAND_START = r"(?P<keywords>\s*(?:(?:if|then|else|do|\{)\s+)*)(?:\w+=\S*\s+|sudo\s+)*(?:\S*/)?"
_SKIPPED = {
    "needs a network": (
        r"apt|apt-get|apt-key|add-apt-repository|apk|yum|dnf|microdnf|zypper|pacman|curl|wget|uvx|npx"
        r"|(?:python[\d.]* -m |uv )?pip[\d.]*(?: -\S+)* (?:install|download)(?!.*--no-index)"
        r"|(?:conda|mamba|micromamba) (?:install|create|update|env)|uv (?:sync|add|(?:tool|python) install)"
        r"|(?:npm|pnpm|yarn) (?:install|ci|add|i)|(?:gem|cargo|go|poetry|pipx|bundle) install|go get|go mod download"
        r"|git clone(?=.*(?:https?://|ssh://|git@))"
    ),
    "needs a second user": r"useradd|adduser|groupadd|addgroup|usermod|chown|chgrp",
}
_NO_EFFECT = ("LABEL", "MAINTAINER", "EXPOSE", "STOPSIGNAL", "CMD", "ONBUILD")  # Harbor replaces an image's CMD
_IGNORED = {
    "USER": "every command runs as the sandbox's root",
    "ENTRYPOINT": "nothing is started before the agent",
    "HEALTHCHECK": "only task.toml's healthcheck is run",
}


@dataclass(frozen=True)
class RunStep:
    """This step runs a command."""

    origin: str
    argv: tuple[str, ...]
    cwd: str
    env: dict[str, str]


@dataclass(frozen=True)
class CopyStep:
    """This step copies one of the task's files or folders. A target that ends in a slash is a folder."""

    origin: str
    source: Path
    target: str
    mode: int | None
    unpack: bool


@dataclass(frozen=True)
class WriteStep:
    """This step writes a file whose text is in the Dockerfile."""

    origin: str
    text: str
    target: str
    mode: int


@dataclass
class Recipe:
    """A Recipe holds one stage of a Dockerfile: its steps, the state that they leave, and what was left out."""

    context: Path
    ignore: list[str]  # the patterns in .dockerignore
    steps: list[RunStep | CopyStep | WriteStep] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    args: dict[str, str] = field(default_factory=dict)
    workdir: str = "/"
    shell: tuple[str, ...] = ("/bin/sh", "-c")

    def includes(self, path: Path) -> bool:
        """Return whether .dockerignore lets a path be copied. The last pattern that matches it or a parent decides."""
        wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
        for pattern in reversed(self.ignore):
            parts = re.findall(r"\*\*/?|\[[^]]+]|.", posixpath.normpath(pattern.removeprefix("!")).lstrip("/"))
            regex = "".join(wildcards.get(part) or (part if len(part) > 1 else re.escape(part)) for part in parts)
            if re.fullmatch(f"{regex}(?:/.*)?", str(path.relative_to(self.context))):
                return pattern.startswith("!")
        return True


@dataclass(frozen=True)
class _Instruction:
    line: int
    name: str
    flags: dict[str, str]
    text: str
    heredocs: list[tuple[str, bool, str]]  # each has its name, whether that was quoted, and its text


def dockerfile_notes(task_dir: Path) -> list[str]:
    """Return a sentence for each part of a task's environment that bubblewrap can't honour."""
    notes = read_dockerfile(task_dir / "environment").notes
    for path in sorted((task_dir / "environment").glob("*compose.y*ml")):
        notes.append(f"{path.name} is not used, so its services don't run")
    for script in ("solution/solve.sh", "tests/test.sh"):
        with suppress(InputError):  # a script need not be UTF-8
            commands = (command for line in _lines(task_dir / script) for command in _COMMAND.findall(line))
            if online := next((each for each in commands if _starts_with(_SKIPPED["needs a network"], each)), None):
                notes.append(f"{script}: {_shown(online)} may need a network, and the sandbox has none")
    config = {}
    with suppress(OSError, ValueError):  # whoever loads the task reports a bad task.toml
        config = tomllib.loads((task_dir / "task.toml").read_text(encoding="utf-8"))
    for name in ("environment", "agent", "verifier"):
        if not isinstance(section := config.get(name), dict):
            continue
        if image := section.get("docker_image"):
            notes.append(f"task.toml: the image {image} is not used; the sandbox has this machine's programs")
        if section.get("network_mode", "no-network") != "no-network" or section.get("allow_internet"):
            notes.append(f"task.toml: [{name}] asks for a network, and the sandbox has none")
        if section.get("user", 0) not in (0, "0", "root"):
            notes.append(f"task.toml: [{name}] names a user, but {_IGNORED['USER']}")
    return [printable(note) for note in notes]


def read_dockerfile(folder: Path) -> Recipe:
    """Return the last stage of the Dockerfile in a task's `environment` folder, or an empty recipe without one."""
    folder, ignore_file, path = folder.resolve(), folder / ".dockerignore", folder / "Dockerfile"
    ignore = [line.strip() for line in _lines(ignore_file) if line.strip() and not line.startswith("#")]
    recipe = before_from = Recipe(folder, ignore)
    stages: dict[str, Recipe] = {}
    for instruction in _instructions(_lines(path)):
        try:
            if instruction.name == "FROM":
                image, *alias = _words(instruction.text, before_from.args)
                note = f"Dockerfile:{instruction.line}: the image {image} is not used; the sandbox has this machine's"
                base = stages.get(image.lower()) or Recipe(folder, ignore, notes=[f"{note} programs"])
                recipe = replace(base, steps=[*base.steps], notes=[*base.notes], env={**base.env}, args={})
                stages |= {name.lower(): recipe for name in alias[1:]}
            else:
                _apply(instruction, recipe, before_from.args, f"{path}:{instruction.line}")
        except ValueError as error:
            raise InputError(f"{path}:{instruction.line}: {printable(brief(error))}; correct this line") from error
    if "PATH" in recipe.env and f"{OWN}/bin" not in recipe.env["PATH"]:
        recipe.env["PATH"] += f":{OWN}/bin"  # for tmux
    return recipe


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split("\n") if path.exists() else []
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} can't be read ({brief(error)}); make it a text file in UTF-8") from error


def _instructions(lines: list[str]) -> Iterator[_Instruction]:
    """Yield each instruction, with its continued lines joined and its here-documents attached."""
    numbered = enumerate(lines, 1)
    code = ((number, line.rstrip()) for number, line in numbered if line.strip()[:1] not in ("", "#"))
    for number, text in code:
        while text.endswith("\\"):
            text = text[:-1] + next(code, (0, ""))[1]
        name, text, *_ = *text.split(None, 1), "", ""
        flags, heredocs = {}, []
        while flag := re.match(r"--([\w-]+)(?:=(\S*))?\s+", text):
            flags[flag[1]], text = flag[2] or "", text[flag.end() :]
        for dash, quote, end in _HEREDOC.findall(text) if name.upper() in ("RUN", "COPY", "ADD") else ():
            if end:
                body = ""
                while (line := next(numbered, (0, end))[1].lstrip("\t" * len(dash))) != end:
                    body += f"{line}\n"
                heredocs.append((end, bool(quote), body))
        yield _Instruction(number, name.upper(), flags, text, heredocs)


def _apply(instruction: _Instruction, recipe: Recipe, global_args: dict[str, str], origin: str) -> None:
    """Add one instruction to the recipe, or raise ValueError with what is wrong with it."""
    name, text, variables = instruction.name, instruction.text, {**ENVIRONMENT, **recipe.args, **recipe.env}
    if not text:
        raise ValueError(f"{name} has nothing after it")
    if name == "ARG":
        for key, has_default, value in (word.partition("=") for word in _words(text, variables)):
            if has_default or key in global_args:
                recipe.args[key] = value if has_default else global_args[key]
    elif name == "ENV":
        first, *rest = words = _words(text, variables)
        pairs = words if "=" in first else [f"{first}={' '.join(rest)}"]
        if not all("=" in pair for pair in pairs):
            raise ValueError("ENV takes NAME=value, with quotes around a value that has spaces")
        recipe.env |= dict(pair.split("=", 1) for pair in pairs)
    elif name == "WORKDIR":
        recipe.workdir = posixpath.normpath(posixpath.join(recipe.workdir, " ".join(_words(text, variables))))
        recipe.steps.append(RunStep(origin, ("mkdir", "-p", recipe.workdir), "/", {}))
    elif name == "VOLUME":
        recipe.steps.append(RunStep(origin, ("mkdir", "-p", *(_json_list(text) or _words(text, variables))), "/", {}))
    elif name == "SHELL":
        if not (shell := _json_list(text)):
            raise ValueError('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
        recipe.shell = tuple(shell)
    elif name == "RUN":
        _add_run(instruction, recipe, origin)
    elif name in ("COPY", "ADD"):
        _add_copy(instruction, recipe, variables, origin)
    elif name in _IGNORED:
        if (name, text) != ("USER", "root"):
            recipe.notes.append(f"Dockerfile:{instruction.line}: {name} is ignored; {_IGNORED[name]}")
    elif name not in _NO_EFFECT:
        raise ValueError(f"{name[:40]} is not a Dockerfile instruction")


def _add_run(instruction: _Instruction, recipe: Recipe, origin: str) -> None:
    """Add a RUN, with `true` in place of each of its commands that can't work in the sandbox."""

    def replace_skipped(command: re.Match[str]) -> str:
        for reason, pattern in _SKIPPED.items():
            if match := _starts_with(pattern, command[0]):
                recipe.notes.append(f"Dockerfile:{instruction.line}: {_shown(command[0])} is skipped; it {reason}")
                return f"{match['keywords']}true "
        return command[0]

    text, heredocs, argv = instruction.text, instruction.heredocs, _json_list(instruction.text)
    if "mount" in instruction.flags and not instruction.flags["mount"].startswith("type=cache"):
        recipe.notes.append(f"Dockerfile:{instruction.line}: RUN runs without its --mount")
    if heredocs and _HEREDOC.fullmatch(text):  # the here-document is the script
        text, heredocs = heredocs[0][2], []
        if text.startswith("#!"):
            recipe.steps.append(WriteStep(origin, text, f"{OWN}/run", 0o755))
            argv = [f"{OWN}/run"]
        text = text.replace("\\\n", "")
    script = _COMMAND.sub(replace_skipped, shlex.join(argv) if argv else text)
    script += "".join(f"\n{body}{end}" for end, _, body in heredocs)
    recipe.steps.append(RunStep(origin, (*recipe.shell, script), recipe.workdir, {**recipe.args, **recipe.env}))


def _starts_with(programs: str, command: str) -> re.Match[str] | None:
    return re.match(rf"{_COMMAND_START}(?:{programs})(?!\S)", re.sub(r"\s+", " ", command))


def _shown(command: str) -> str:
    return f"`{' '.join(command.split())[:80]}`"


def _add_copy(instruction: _Instruction, recipe: Recipe, variables: dict[str, str], origin: str) -> None:
    name, where = instruction.name, f"Dockerfile:{instruction.line}"
    if "from" in instruction.flags:
        recipe.notes.append(f"{where}: {name} --from={instruction.flags['from']} is skipped, because it needs an image")
        return
    listed = [_substitute(word, variables) for word in _json_list(instruction.text)]
    *sources, target = listed or _words(instruction.text, variables)
    if not sources:
        raise ValueError(f"{name} needs a source and a target")
    target = posixpath.join(recipe.workdir, f"{target}/" if len(sources) > 1 else target)
    mode = int(instruction.flags["chmod"], 8) if "chmod" in instruction.flags else None
    for flag in sorted(instruction.flags.keys() - {"chmod", "link"}):
        recipe.notes.append(f"{where}: {name} copies without its --{flag}")
    for end, is_quoted, body in instruction.heredocs:
        text = body if is_quoted else _substitute(body, variables)
        recipe.steps.append(WriteStep(origin, text, target + end * target.endswith("/"), mode or 0o644))
    for source in (source for source in sources if not source.startswith("<<")):
        if re.match(r"\w+://|git@", source):
            recipe.notes.append(f"{where}: {name} {source} is skipped, because it needs a network")
            continue
        pattern = posixpath.normpath(f"/{source}").lstrip("/")  # as in Docker, `..` stops at the context
        paths = sorted(filter(recipe.includes, recipe.context.glob(pattern))) if pattern else [recipe.context]
        if not paths and not re.search(r"[*?[]", pattern):
            raise ValueError(f"{name} names {source}, which is not in {recipe.context} or is in its .dockerignore")
        for path in paths:
            if not (path.exists() and path.resolve().is_relative_to(recipe.context)):
                raise ValueError(f"{name} names {source}, which is a link to nothing in {recipe.context}")
            recipe.steps.append(CopyStep(origin, path, target, mode, unpack=name == "ADD"))


def _json_list(text: str) -> list[str]:
    """Return the words of an instruction in JSON form, or none if it is in shell form."""
    with suppress(ValueError):
        if isinstance(words := json.loads(text), list):
            return [str(word) for word in words]
    return []


def _words(text: str, variables: dict[str, str]) -> list[str]:
    """Split an instruction's text into words, remove their quotes, and fill in their variables."""

    def unquote(match: re.Match[str]) -> str:
        if (part := match[0])[0] in "\\'":
            return part[1] if part[0] == "\\" else part[1:-1]
        return _substitute(part[1:-1].replace('\\"', '"') if part[0] == '"' else part, variables)

    return [re.sub(f"{_QUOTED}|{_VARIABLE}", unquote, word) for word in _WORD.findall(text)]


def _substitute(text: str, variables: dict[str, str]) -> str:
    """Fill in `$NAME`, `${NAME}`, `${NAME:-default}` and `${NAME:+other}`."""

    def value_of(match: re.Match[str]) -> str:
        if match[0][0] == "\\":
            return match[0][1]
        value, word = variables.get(match["name"] or match["braced"], ""), _substitute(match["word"] or "", variables)
        return (value and word) if match["operator"] == "+" else (value or word)

    return re.sub(rf"\\[$\\]|{_VARIABLE}", value_of, text)
