"""Without --run, a script gives the words that bash would, and nothing in it is run."""

import os
import subprocess

import pytest

from reelrl.errors import InputError
from reelrl.launch_scripts.convert import convert
from reelrl.launch_scripts.overrides import read_overrides
from reelrl.launch_scripts.shell.command import VERL
from scripts import SCRIPT, START, A, M, R, translation_of, words


def test_a_script_gives_the_words_that_bash_would(tmp_path):
    printer = tmp_path / "python3"
    printer.write_text('#!/bin/sh\nshift 2; printf "%s\\n" "$@"\n')
    printer.chmod(0o755)
    for given in ({}, {"MODEL": "other", "ROUNDS": "7"}, {"EXTRA": "10"}, {"DEVICE": "npu"}):
        environment = {"ROOT": "/d", "PATH": f"{tmp_path}:{os.environ['PATH']}"} | given
        ran = subprocess.run(["bash", "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True)
        expected = [line for line in ran.stdout.splitlines()[:-1] if not line.startswith("+ ")]
        assert words(SCRIPT, **environment) == expected
        log = f"\x1b[36m(pid=1)\x1b[0m it's starting\n{ran.stderr}12:00 step:1 (can't parse\n"
        assert words(log) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_that_windows_saved(encoding, monkeypatch):
    monkeypatch.setenv("ROOT", "/d")
    saved = SCRIPT.replace("\n", "\r\n").encode(encoding)
    assert convert(saved, None, VERL).settings == convert(SCRIPT.encode(), None, VERL).settings


def test_nothing_is_run(tmp_path):
    mark = tmp_path / "ran"
    script = f"touch {mark}\nA=`touch {mark}`\n{START} data.val_files=$(touch {mark}) {M}.path=$A *.seed=1"
    translation = translation_of(*words(script)[:2], *words(f"{START} trainer.nnodes=$(touch {mark})"))
    assert not mark.exists() and list(translation.ignored) == ["trainer.nnodes"]
    assert translation.unsupported.keys() == {"data.val_files", f"{M}.path"}
    assert all("is not run here" in reason for reason in translation.unsupported.values())


@pytest.mark.parametrize(
    "before",
    [
        "N=1\nif [ -f x ]; then N=2; fi",
        "N=1\nif which x; then\n  N=2\nelse\n  N=3\nfi",
        "N=1\ncase $(uname) in\n  a) N=2 ;;\n  *) ;;\nesac",
        "N=1\n[ -f x ] && N=2",
        "for N in 1 2; do",
        "N=$((2 ** 99999999))",
        "M=ab; N=${M/a/1}",
        "N=1; let N=N*2",
        "N=1; ((N *= 2))",
        "N=1; export A N=2",
        "N=1; read -r N <<E\n2\nE",
        "N=(1); N[0]=2",
        "N=1; unset N",
        "set -- 2; N=${1:-1}",
        "",
    ],
)
def test_a_value_that_depends_on_a_run_is_not_guessed(before):
    script = f"{before}\n{START} {R}.n=$N"
    assert list(translation_of(*words(script)).unsupported) == [f"{R}.n"]
    assert not translation_of(*words(script), f"{R}.n=2").unsupported


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("python3 -m recipe.other a.b=1", "has no `python3 -m verl.trainer.main_ppo`"),
        (f"{START} a.b=1 \\ \n c.d=2", "line 2 has an argument, and the command has ended"),
        (f"{START} a.b=1 \\\n # c.d=1 \\\n c.d=2", "line 3 has an argument"),
        (f"{START} a.b=1\n{START} a.b=2", "lines 1, 2 start different commands"),
        (f"{START} a.b='1", "line 1 lacks a closing '"),
        (f"{START} a.b=[1, 2]", "not closed"),
        (f"{START} a.b=1 stray", "'stray' is not key=value"),
        (f"{START} a.b=1 $(cat more)", "is not run here.*--run"),
        (f"{START} a.b=1\n5 c.d=2", "line 2 has an argument"),
        (f'C=({START} a.b=1)\n"${{C[@]}}" c.d=2', "inside quotes or an array.*--run"),
        (f"C=(\n{START}\na.b=1\n)", "inside quotes or an array"),
        (f"bash -c '{START} a.b=1'", "inside quotes or an array"),
        (f'run() {{ {START} a.b=1 "$@"; }}\nrun c.d=2', "how its function run is called"),
        (f"N=1\nrun() {{ {START} a.b=$N; }}\nN=2; run", "how its function run is called"),
        ("python3 -m recipe.dapo.main_dapo a.b=1", "it starts recipe.dapo.main_dapo"),
        ("python3 -m verl.trainer.main config=a.yaml", "it starts EasyR1; use `reelrl from-easyr1`"),
        ("torchrun -m verl.trainer.sft_trainer a.b=1", "only RL is translated"),
        (f"{START} a.b=" + "${A:-" * 500, "nested too deeply"),
        (f"{START} {A}.optim.lr=-1", f"train.lr = -1 in verl's {A}.optim.lr is not valid"),
    ],
)
def test_a_command_that_cannot_be_read_says_why(text, message):
    with pytest.raises(InputError, match=message):
        translation_of(*words(text))


@pytest.mark.parametrize(
    "text",
    [
        f"$ {START} \\\n> a.b=1 \\\n> c.d=[x,y]",
        f"+ ray job submit -- {START} a.b=1 'c.d=[x,y]'\nRunning entrypoint: {START} a.b=1 c.d=[x, y]",
        "python3 -m verl.trainer.main_ppo_sync a.b=1 c.d=[x,y]",
        "Error executing job with overrides: ['a.b=1', 'c.d=[x,y]']",
        f'main() {{\n  {START} a.b=1 c.d=[x,y] $UNSET "$@"\n}}\nmain "$@"\n',
        f'N=2; USE=true; if $USE; then N=1; fi; if [ -n "$DEBUG" ]; then N=3; fi\n{START} a.b=$N c.d=[x,y]',
    ],
)
def test_other_ways_in_which_a_command_arrives(text):
    assert words(text) == ["a.b=1", "c.d=[x,y]"]


def test_values_are_read_as_hydra_does():
    given = [
        "a=[x, 'y,z',[1]]",
        "b={c:1e-6,d:{e:NULL}}",
        "f='007'",
        "g=1_000",
        "h=${g}",
        "i=n${g}",
        "j=hdfs://x",
        "k=007",
        'l={"n": 16, "top_p":0.7, m.x:[a.py:f, "b:c"]}',
    ]
    assert read_overrides(given) == {
        **{"a": ["x", "y,z", [1]], "b.c": 1e-6, "b.d.e": None, "f": "007"},
        **{"g": 1000, "h": 1000, "i": "n1000", "j": "hdfs://x", "k": "007"},
        **{"l.n": 16, "l.top_p": 0.7, "l.m.x": ["a.py:f", "b:c"]},
    }
