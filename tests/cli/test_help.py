"""--help and the shell's completion."""

import shlex
import subprocess

import pytest
from typer.testing import CliRunner

from embodia.cli import app
from tests import support


def printed(*words, **environment):
    finished = CliRunner().invoke(app, words, env=environment, prog_name="embodia", terminal_width=80)
    assert finished.exit_code == 0, finished.output
    return finished.output


def test_the_commands_are_listed_by_step_with_whole_summaries():
    steps = printed("--help").partition("Get started:")[2]
    assert "\nTrain:\n  plan " in steps and "\nDeploy:\n  drive " in steps
    summaries = [line for line in steps.splitlines() if line.startswith(" ")]
    assert len(summaries) == len(app.registered_commands)
    assert all(line.endswith(".") and "..." not in line for line in summaries)


def test_a_commands_help_starts_with_what_must_be_given():
    text = printed("train", "--help")
    assert text.startswith("Usage: embodia train RECIPE --data DATASET --out RUN [OPTIONS]\n")
    assert "--steps N " in text and "<" not in text


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("in", "init ingest inspect"),
        ("train tiny --sa", "--save-every"),
        ("train own-robot", "own-robot-realtime own-robot"),
        ("run pi", "pick pipeline.yaml pictures/"),
        ("run pip", ""),  # with no suggestion, the shell offers the paths
        ("eval runs/a --suite pushc", "pushcube-bias pushcube"),
        ("ingest raw data --card so1", "so100 so101"),
        ("augment data out --mode r", "restyle"),
        ("--version e", "edit eval export"),
    ],
)
def test_tab_offers_commands_flags_and_names(line, offered, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipeline.yaml").touch()
    (tmp_path / "pictures").mkdir()
    words = {"COMP_WORDS": f"embodia {line}", "COMP_CWORD": str(len(line.split()))}
    assert sorted(printed(_EMBODIA_COMPLETE="complete_bash", **words).split()) == sorted(offered.split())


@pytest.mark.slow
def test_bash_completes_after_installing_and_imports_nothing_heavy(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    program = shlex.quote(support.EMBODIA)
    script = f"""
        {program} --install-completion >&2
        source ~/.bashrc
        function=$(complete -p embodia | grep -o '_embodia[a-z_]*')
        COMP_WORDS=(embodia train nano-dr) COMP_CWORD=2
        PYTHONPROFILEIMPORTTIME=1 $function {program}
        echo "${{COMPREPLY[@]}}"
    """
    finished = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert finished.stdout == "nano-droid\n", finished.stderr
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "typer" in imported and imported.isdisjoint({"torch", "ray", "mlflow", "numpy"})
