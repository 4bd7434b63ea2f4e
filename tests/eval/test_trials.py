"""`eval --trials`: the verdict, the table as people save it, and what is stored."""

import contextlib
import csv
import json
from unittest import mock

import numpy as np
import pytest
from scipy.stats import binomtest

import embodia
from embodia import cli
from embodia.errors import InputError
from embodia.eval import trial_table
from embodia.eval.trials import Trial, judge_trials
from embodia.lineage import tracing
from embodia.platform import tracking

HEADER = "policy,scene,success\n"
CLEAN = HEADER + "act,1,1\npi 0,1,0\nact,2,0\npi 0,2,1\n"


@pytest.fixture(autouse=True)
def mlflow(monkeypatch):
    run = mock.Mock()
    monkeypatch.setattr(tracking, "run", lambda *_: contextlib.nullcontext(run))
    return run


def read(text):
    return trial_table.read(text if isinstance(text, bytes) else text.encode(), "t.csv")


def verdict_on(text):
    trials, notes = read(text)
    return judge_trials(trials, "t.csv", "", notes)


def table(**outcomes):
    """A "." is a scene that the policy did not have."""
    rows = [(name, *pair) for name, marks in outcomes.items() for pair in enumerate(marks, 1)]
    return HEADER + "".join(f"{name},{scene},{mark}\n" for name, scene, mark in rows if mark != ".")


@pytest.mark.parametrize("seed", range(12))
def test_the_verdict_is_scipys_exact_test(seed):
    generator = np.random.default_rng(seed)
    count = 2 + seed % 2
    solved = generator.random((count, 30)) < generator.uniform(0.2, 0.9, (count, 1))
    # Each task has its own scenes 0 to 14.
    rows = [f"p{i},{n % 15},{solved[i, n]},task {n // 15}\n" for i in range(count) for n in range(30)]
    best, *others = verdict_on("policy,scene,success,task\n" + "".join(generator.permutation(rows))).ranking
    of_best = solved[int(best.checkpoint[1])]
    assert of_best.sum() == solved.sum(axis=1).max()
    assert best.ci95 == pytest.approx(binomtest(best.successes, 30).proportion_ci(method="wilson"))
    for standing in others:
        own = solved[int(standing.checkpoint[1])]
        p = binomtest(int((own & ~of_best).sum()), int((own != of_best).sum())).pvalue * (count - 1)
        assert standing.p == pytest.approx(min(p, 1))
        assert standing.verdict == ("worse" if p < 0.05 else "tie")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=,\nTrials of 3 May; policy; scene\n\n" + CLEAN.replace("\n", "\n,,\n") + "Total,6,1\nBy Ana\n",
        ' Policy ,"SCENE",Success (1/0),note,note\nact,01,Yes,"a, b\nc"\npi 0,1.0,✗\nact,2,FAIL\npi 0,2,TRUE',
        "Success?;Scene;Policy\n1,0;1,00;act\n0%;1;pi\N{NO-BREAK SPACE}0\nFALSCH;2;act\n✔️;2;pi  0\n",
        "| policy | scene | success |\n|---|---|---|\n|act|1|s|\n|pi 0|1|f|\n|act|2|n|\n|pi 0|2|y|\n",
        'policy  scene success\nact     1 1\n"pi 0"  1 0\nact     2 0\n"pi 0"  2 1\n',
        HEADER + "act,1,1\npi 0,1,0\n# act,2,1\nscene,policy,success\n2,ACT ,0\n2,Pi0,1\n3,act,skipped\n",
        CLEAN.replace("success", "success,note").replace("act,1,1", "act,1,1,café").encode("cp1252"),
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(saved):
    trials = [(trial.policy, trial.scene, trial.success) for trial in read(saved)[0]]
    assert trials == [("act", "1", True), ("pi 0", "1", False), ("act", "2", False), ("pi 0", "2", True)]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN + "act,3,\n", "line 6 holds an empty cell under 'success'"),
        (CLEAN + "\nact,3,x\n", "line 7 holds 'x' under 'success'"),
        (CLEAN + "act,3,0.5\n", "line 6 holds '0.5'"),
        (CLEAN + "act;3;1\n", "line 6 holds an empty cell under 'scene'"),
        (CLEAN + "#REF!,3,1\n", "line 6 holds '#REF!' under 'policy'"),
        (CLEAN + ",3,1\n", "line 6 holds an empty cell under 'policy'"),
        (CLEAN + "Max,3,\nact,3,1\n", "line 6 holds an empty cell under 'success'"),
        (CLEAN + "ACT,2,1\n", "line 4 holds 'act' under 'policy', and line 6 holds 'ACT'"),
        (CLEAN + "act,3,1,0\n", "line 6 of its table has 4 cells"),
        ((CLEAN + "café,3,1\n").encode("cp1252"), "line 6 .* not UTF-8"),
        ("policy,scene,success,task\na,1,1,fold\nb,1,0,\n", "line 3 holds an empty cell under 'task'"),
        ('policy,scene,success,note\na,1,1,"odd\nb,1,0,\na,2,1,5"\nb,2,0,\n', "line 2 has a quotation mark"),
        ("Title\npolicy;scene;result\na;1;1\n", "line 2, 'policy, scene, result', has no column success"),
        ("policy,scene,success,Success\na,1,1,0\n", "two columns called 'success'"),
        (HEADER, "no trial"),
        ("", "no header"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line_and_cell(saved, message):
    with pytest.raises(InputError, match=f"t.csv: .*{message}"):
        read(saved)


def test_scenes_that_only_look_like_one_number_stay_apart():
    scenes = ["1.1", "1.10", "1 12", "11 2"]
    assert [trial.scene for trial in read(HEADER + "".join(f"a,{one},1\n" for one in scenes))[0]] == scenes


def test_repeats_all_count_and_do_not_pass_for_new_scenes():
    verdict = verdict_on(HEADER + table(a="1111", b="0000").removeprefix(HEADER) * 3 + "a,1,0\n")
    best, other = verdict.ranking
    assert (best.successes, best.episodes, other.paired.episodes) == (12, 13, 12)
    assert other.p == pytest.approx(binomtest(0, 4).pvalue)
    assert "several trials" in verdict.notes[0]


def test_policies_are_compared_only_in_the_scenes_that_both_had():
    verdict = verdict_on(table(easy="0000000" + "1" * 20, hard="1111111", late="1"))
    assert [standing.checkpoint for standing in verdict.ranking] == ["hard", "late", "easy"]
    assert verdict.ranking[2].p == pytest.approx(2 * binomtest(0, 7).pvalue)
    assert "Not every policy was tried in the scenes 2, 3, 4 and 23 more" in verdict.notes[0]


def test_policies_without_a_common_scene_are_not_compared():
    verdict = verdict_on(table(a="0" * 9, b="." * 9 + "1" * 9))
    assert (verdict.ranking[1].p, verdict.in_words(verdict.ranking[1])) == (None, "not compared")
    assert "a has no scene in common with b" in verdict.notes[1]


def test_a_written_table_holds_no_formula_and_reads_back(tmp_path):
    names = ["=1+1", "-a", "'=b", "@c", 'd;"e",f', "'g'"]
    trials = [Trial(policy=name, scene="1", success=True, task=f"+{name}") for name in names]
    trial_table.write(tmp_path / "t.csv", trials)
    rows = csv.reader((tmp_path / "t.csv").read_text().splitlines())
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert read((tmp_path / "t.csv").read_bytes())[0] == trials


def test_the_command_reports_tracks_and_traces(tmp_path, capsys, mlflow):
    file = tmp_path / "t.csv"
    file.write_text(table(**{"<b>[red]/new": "1" * 8, "old": "10000000"}))
    words = ["eval", "--trials", str(file), "--out", str(tmp_path / "out"), "--json"]
    cli.app(words, standalone_mode=False)
    printed = capsys.readouterr()
    summary = json.loads(printed.out)
    assert summary["best"] == "<b>[red]/new" and "<b>[red]/new" in printed.err
    assert [(one["checkpoint"], one["successes"], one["episodes"]) for one in summary["scores"]] == [
        ("<b>[red]/new", 8, 8),
        ("old", 1, 8),
    ]
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;[red]/new" in page and "clearly ahead" in page
    assert not any(
        word in page.lower() for word in ("<b>[red]", "seed", "latency", "simulator", "checkpoint")
    )

    cli.app(words, standalone_mode=False)
    [[(_, metrics)]] = [call.args[0] for call in mlflow.log_metrics.call_args_list]
    assert (metrics["success/old"], metrics["p/old"]) == (1 / 8, 2 / 2**7)
    assert tracing.trace(tmp_path / "out")["table"]["state"] == "ok"
    file.write_text(file.read_text() + "old,9,1\n")
    cli.app(["inspect", str(tmp_path / "out")], standalone_mode=False)
    assert "t.csv  [CHANGED]" in capsys.readouterr().err
    assert embodia.evaluate(trials=file, out=tmp_path / "out")["ranking"][1]["episodes"] == 9


def test_trials_go_with_nothing_to_run(tmp_path):
    with pytest.raises(InputError, match="Give only --out"):
        embodia.evaluate("runs/a", trials="t.csv", out=tmp_path)
