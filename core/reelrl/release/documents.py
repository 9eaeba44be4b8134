"""Generate the dataset card, TRANSFER.md and DATA_LAYOUT.md. `fix_notes` adds what concerns the fixes."""

import shlex
from collections import defaultdict
from importlib.metadata import version
from typing import Any

import yaml
from rich.filesize import decimal

from reelrl.markdown import code, escape, table
from reelrl.release.contents import CHECKPOINT_NOTES
from reelrl.release.fix_notes import FRONT_MATTER, without_notes
from reelrl.release.listing import CARD, CORE, DOCUMENTS, Listing, ReleaseEntry
from reelrl.release.spec import ReleaseSpec


def card(spec: ReleaseSpec, readme: str) -> str:
    """Return the dataset card: the Hub's metadata, then the source's README.

    The Hub's viewer is turned off, because the shards refer to media files that it can't load.
    """
    metadata = {"pretty_name": spec.name, "license": spec.license, "tags": ["reinforcement-learning"], "viewer": False}
    header = yaml.safe_dump({k: v for k, v in metadata.items() if v is not None}, sort_keys=False, allow_unicode=True)
    pointer = (
        f"**This is the packed release {escape(spec.name)}.** {spec.description.strip()}".rstrip()
        + "\nStart with [TRANSFER.md](TRANSFER.md). [DATA_LAYOUT.md](DATA_LAYOUT.md) says what is in it."
    )
    own = FRONT_MATTER.sub("", without_notes(readme))
    if own.lstrip().startswith("**This is the packed release"):  # a tree that was itself unpacked
        own = own.partition("says what is in it.\n")[2]
    return f"---\n{header}---\n\n{pointer}\n\n{own.strip()}\n"


def _block(*commands: str) -> str:
    return "```sh\n" + "\n".join(command.strip() for command in commands) + "\n```"


def transfer(spec: ReleaseSpec, listing: Listing, checkpoints: list[str], environments: dict[str, Any]) -> str:
    """Return TRANSFER.md, which gives a recipient the commands to run in order."""
    sections = [
        (
            "Verify",
            _block("sha256sum --strict --quiet -c SHA256SUMS"),
            "It prints nothing if all is well. Download any file that it names again. Hashes prove that the files are "
            "those that were listed, not who listed them: if there is a `SHA256SUMS.sig`, check it against the "
            "author's public key, with `openssl dgst -sha256 -verify KEY.pem -signature SHA256SUMS.sig SHA256SUMS`. "
            "`reelrl release verify . --key KEY.pem` does both, is faster, and also finds stray files.",
        )
    ]
    if listing.archives:
        extractions = (f"tar -xf {shlex.quote(archive.path)}" for archive in listing.archives)
        # The archive's README lacks the announcements of later fixes.
        commands = _block(f"cp {CARD} .{CARD}", *extractions, f"mv .{CARD} {CARD}")
        note = "Do this once: `tar` overwrites your changes. `reelrl release unpack . --out .` never does."
        sections.append(("Unpack", commands, note))
    sections.append(
        (
            "Apply the fixes",
            _block("python3 tools/apply_fixes.py"),
            "It needs only Python, and applies all of them or none. Run it again after each new download.",
        )
    )
    if environments:
        commands = _block(*(f"bash environments/{name}/restore.sh" for name in environments))
        sections.append(("Restore the environment", commands, _environment_table(environments)))
    elif not spec.environments:  # a source tree has none either, until it is packed
        note = (
            f"This release records no Python environment. It was packed with reelrl {version('reelrl')}. For commands "
            "that use reelrl, install that version or a later one: run `pip install '.[train]'` in a copy of reelrl's "
            "source, or `pip install 'WHEEL[train]'` with its wheel."
        )
        sections.append(("Install the trainer", "", note))
    model = checkpoints[0] if checkpoints else next((e.upstream.repo for e in listing.pinned if e.upstream), "")
    sections += [(step.title, _block(step.run.replace("{model}", shlex.quote(model))), "") for step in spec.steps]
    parts = [f"# Receiving {escape(spec.name)}", spec.description.strip(), _introduction(listing)]
    for number, (title, *paragraphs) in enumerate(sections, 1):
        parts += [f"## {number}. {title}", *paragraphs]
    return "\n\n".join(filter(None, parts)) + "\n"


def _introduction(listing: Listing) -> str:
    counted = _without_fixes(listing.carried)
    text = (
        f"Besides its fixes and documents, this release has {len(counted):,} files, "
        f"{decimal(sum(entry.size for entry in counted))} in all; [DATA_LAYOUT.md](DATA_LAYOUT.md) lists them. "
        "Run the commands below in order, in this folder."
    )
    if listing.pinned:
        text += (
            " Its starting model is pinned on the Hub, and not carried: `reelrl release fetch --out .` brings it in."
        )
    return text


def _environment_table(environments: dict[str, Any]) -> str:
    rows = [["environment", "goes to", "packages", "Python", "CUDA", "NCCL", "recorded on"]]
    for name, facts in environments.items():
        versions = [escape(str(facts[key] or "none")) for key in ("python", "cuda", "nccl", "platform")]
        rows.append([escape(name), code(facts["folder"]), str(len(facts["packages"])), *versions])
    return table(rows)


def _without_fixes(entries: list[ReleaseEntry]) -> list[ReleaseEntry]:
    return [entry for entry in entries if not entry.path.startswith("fixes/") and entry.path not in DOCUMENTS]


def layout(spec: ReleaseSpec, listing: Listing, data: str) -> str:
    """Return DATA_LAYOUT.md: a table of the release's folders and archives, followed by the Markdown in `data`."""
    groups: dict[str, list[ReleaseEntry]] = defaultdict(list)
    for entry in sorted(_without_fixes(listing.files), key=lambda entry: entry.path):
        parts = entry.path.split("/")
        depth = 2 if parts[0] == "checkpoints" and len(parts) > 2 else 1
        groups[entry.path if entry.members is not None else "/".join(parts[:depth]) + "/"].append(entry)
    rows = [["path", "files", "size", "holds"]]
    for name, entries in groups.items():
        count, size = len(entries[0].members or entries), decimal(sum(entry.size for entry in entries))
        rows.append([code(name), f"{count:,}", size, _role(name, entries[0])])
    rows.append(["`fixes/`", "", "", "the fix series, in the order of `series.json`"])
    closing = (
        "`SHA256SUMS` and `RELEASE_FILES.json` list these files; pinned ones are in `RELEASE_FILES.json` alone. "
        "Runs write under `runs/`, never into a listed file."
    )
    return "\n\n".join(filter(None, [f"# What is in {escape(spec.name)}", table(rows), closing, data.strip()])) + "\n"


def _role(name: str, entry: ReleaseEntry) -> str:
    if entry.upstream:
        return f"not carried: pinned to {code(entry.upstream.repo)} at {code(entry.upstream.revision)}"
    if name.startswith("environments/"):
        return "exact package versions, and a script that restores them"
    if entry.path in CHECKPOINT_NOTES and name == "checkpoints/":
        return "the starting model's pins, and a README"
    roles = {
        CORE: "the trainer's source, tests and build files",
        "validation_media.tar": "the media that only validation uses; they unpack into `data/`",
        "commands/": "settings and launch commands",
        "data/": "the data set",
        "evidence/": "the author's runs, their verdict and `report.html`; `reelrl reproduce` compares with them",
        "tools/": "scripts for the recipient",
    }
    return roles.get(name, "a starting checkpoint")
