"""The README's commands run as written, the docs' links lead somewhere, and each command's help has an example."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from reelrl.cli import app
from releases import commands_in, git, run, write_tree
from samples import mixed_rows, write_rows

ROOT = Path(__file__).parents[2]
SHORT = "train.steps=1 train.prompts_per_step=2 rollout.samples=2 rollout.max_new_tokens=2 eval.max_new_tokens=2"
# Runs are cut short. `make demo` and `make test` take minutes, and are only planned.
SHIMS = f"""
reelrl() {{ "$PYTHON" -m reelrl "$@" $([ "$1" != train ] || echo {SHORT}); }}
bash() {{ command bash "$@" {SHORT}; }}
make() {{ command make --dry-run "$@" >/dev/null; }}
"""


@pytest.mark.slow
@pytest.mark.repository
def test_the_commands_run(model_folder, tmp_path):
    git(tmp_path, "clone", ROOT, source := tmp_path / "source")
    shutil.copytree(model := model_folder("qwen3_vl"), source / "Qwen/Qwen3-VL-2B-Instruct")
    rows = mixed_rows(source)
    for name in ("train", "val"):
        write_rows(source / f"{name}.parquet", rows)
    write_tree(source, {"run_grpo.sh": "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo\n"})
    shutil.copytree(model, source / "checkpoints/sft")
    given = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "VAL_INDEX": "val.parquet", "MAKEFLAGS": ""}
    output = run("bash", "-ec", SHIMS + commands_in(ROOT / "README.md"), cwd=source, env=os.environ | given)
    assert output.count("Finished at step 1") == 2 and "grpo" in (source / "from-verl.yaml").read_text()


@pytest.mark.repository
def test_each_link_leads_to_a_file_and_a_heading():
    pages = [ROOT / "README.md", ROOT / "commands/README.md", ROOT / "checkpoints/README.md", *ROOT.glob("docs/*.md")]
    pages += ROOT.glob("examples/**/README.md")
    reached = set()
    for page in pages:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
            reached.add(target := (page.parent / name).resolve() if name else page)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert target.exists() and anchor in ["", *anchors], (page, name, anchor)
    assert set(pages) <= reached


@pytest.mark.repository
def test_each_page_that_a_message_or_a_comment_names_exists():
    # A released fix holds the source of its time, and the recorded release holds that of its own.
    frozen = (":!fixes", ":!tests/compatibility")
    mentions = run("git", "grep", "-IoE", r"\bdocs/[a-z-]+\.md", "--", ".", *frozen, cwd=ROOT).splitlines()
    assert [mention for mention in mentions if not (ROOT / mention.rpartition(":")[2]).is_file()] == []


def leaves(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from leaves(inner, (*path, name)) if hasattr(inner, "commands") else [((*path, name), inner)]


@pytest.mark.parametrize("group", [[], ["data"], ["release"], ["fixes"]])
def test_no_summary_is_cut_off(group):
    listed = CliRunner().invoke(app, [*group, "--help"]).output.partition("Commands:")[2]
    assert listed and "..." not in listed


def test_each_commands_help_has_an_example_of_itself():
    found = dict(leaves(typer.main.get_command(app)))
    assert len(found) > 25
    for path, command in found.items():
        words = shlex.split(command.help.partition("Example: reelrl ")[2].partition("\n\n")[0])
        flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        assert tuple(words[: len(path)]) == path and {word for word in words if word.startswith("--")} <= flags, path
