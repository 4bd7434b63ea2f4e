"""The real LIBERO, judged by LeRobot's wrapper of it. `make test-libero` installs it."""

import json
import os
import pty
import subprocess
import sys
from contextlib import closing

import av
import numpy as np
import pytest

from embodia import simulators
from embodia.eval.suite import Suite
from embodia.platform.config import settings
from embodia.simulators.libero import installation
from embodia.simulators.libero.environment import Environment
from embodia.simulators.libero.tasks import Task
from tests.simulators.libero import demonstration
from tests.simulators.libero.demonstration import NAME, SIZE, SUITE
from tests.support import embodia_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real_libero")]

TASK = f"libero:{SUITE}/{NAME}"
SEED = 7
WAVING = np.random.default_rng(0).uniform(-1, 1, (6, 7)).astype(np.float32)


@pytest.fixture(scope="module")
def shown(real_libero):
    return demonstration.demonstrate(SEED)


@pytest.fixture(scope="module")
def raw(shown, tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    demonstration.write(shown, folder)
    return folder


@pytest.fixture(scope="module")
def simulator(real_libero):
    with closing(simulators.create(TASK, {"size": SIZE})) as opened:
        yield opened


def assert_same(ours, theirs):
    """LeRobot's pictures are the mirror image of upright ones."""
    assert np.array_equal(ours.pictures["agentview"][:, ::-1], theirs["observation.images.image"])
    assert np.array_equal(ours.pictures["eye_in_hand"][:, ::-1], theirs["observation.images.image2"])
    assert ours.state == pytest.approx(theirs["observation.state"], abs=1e-6)


def rows(out):
    return [json.loads(line) for line in (out / "episodes.jsonl").read_text().splitlines()]


def test_the_same_actions_give_lerobots_pictures_states_and_outcome_whatever_ran_before(simulator, shown):
    assert shown.successes[-1]
    before = simulator.start([100_000_003], "nominal")
    for action in shown.actions[:45]:  # they leave the gripper closed
        before.step([0], action[None])

    for block in ([SEED], [3, SEED]):  # the second episode of a block gets a new environment
        episode = block.index(SEED)
        scenes = simulator.start(block, "nominal")
        statuses = []
        for step, action in enumerate(shown.actions):
            if step % 16 == 0:
                assert_same(*scenes.observe([episode]), shown.observations[step])
            statuses += scenes.step([episode], action[None])
        assert_same(*scenes.observe([episode]), shown.observations[-1])
        assert [status.success for status in statuses] == shown.successes
        assert [status.over for status in statuses] == shown.successes
        assert [status.reward for status in statuses] == shown.rewards


@pytest.mark.parametrize(("suite", "number"), [("libero_spatial", 4), ("libero_10", 9)])
def test_tasks_that_draw_an_opening_place_their_fixtures_as_lerobot_does(suite, number):
    from lerobot.sim.integrations.libero import canonical_observation

    theirs = demonstration.lerobots_environment(suite, number, 49, size=256)
    with closing(theirs):
        theirs.reset(seed=49)
        last = [theirs.step(action)[0] for action in WAVING][-1]
    with closing(simulators.create(f"libero:{suite}/{number}")) as ours:
        ours.start([5], "nominal")
        scenes = ours.start([49], "nominal")
        for action in WAVING:
            scenes.step([0], action[None])
        assert_same(*scenes.observe([0]), canonical_observation(last))


def test_a_new_layout_is_the_one_that_a_rebuilt_scene_draws_also_inside_a_drawer():
    with closing(demonstration.lerobots_environment("libero_spatial", 4, None)) as theirs:
        theirs.reset(seed=77)
        expected = theirs._env.get_sim_state()
    with closing(Environment(Task.find("libero_spatial/4"))) as ours:
        ours.reset(5, None)
        ours.reset(77, None)
        assert ours.env.sim.get_state().flatten() == pytest.approx(expected, abs=1e-9)


def test_a_seed_beyond_the_benchmarks_gives_a_layout_of_its_own_and_leaves_numpys_generator(simulator):
    np.random.seed(1)
    seeds = [0, 50, 1_500_000, 100_000_000, 50]
    pictures = [simulator.start([seed], "nominal").observe([0])[0].pictures["agentview"] for seed in seeds]
    assert len({picture.tobytes() for picture in pictures}) == 4
    assert np.array_equal(pictures[1], pictures[-1])
    assert np.random.random() == np.random.RandomState(1).random()


def test_the_idle_steps_count_towards_nvidias_limit(simulator):
    scenes = simulator.start([0], "nominal")
    statuses = [scenes.step([0], np.zeros((1, 7), np.float32))[0] for _ in range(300 - 10)]
    assert [status.over for status in statuses].index(True) == len(statuses) - 1
    assert statuses[-1].truncated


@pytest.mark.parametrize("name", ["spatial", "object", "goal", "10"])
def test_the_suites_have_liberos_tasks_instructions_and_start_states(name):
    from lerobot.sim.integrations import libero

    theirs = libero._get_suite(f"libero_{name}")
    addresses = settings.load("suite", f"libero-{name}", Suite).tasks
    ours = [Task.find(address.removeprefix("libero:")) for address in addresses]
    assert [(task.name, task.instruction) for task in ours] == [
        (one.name, one.language) for one in theirs.tasks
    ]
    for number, task in enumerate(ours):
        assert len(task.initial_states()) == 50
        assert np.array_equal(task.initial_states(), libero.get_task_init_states(theirs, number))


def test_a_demonstration_in_liberos_layout_is_ingested_and_replayed_in_its_own_scene(raw, shown, tmp_path):
    data = tmp_path / "data"
    out = tmp_path / "replay"
    assert embodia_json("ingest", raw, data)["episodes"] == 1
    options = ("--suite", "libero-goal", "--workers", 1, "--set", f"simulator.size={SIZE}")
    options += ("--set", f"tasks=[libero:{SUITE}/0, libero:{SUITE}/{demonstration.NUMBER}]")
    [score] = embodia_json("eval", "--replay", data, *options, "--out", out)["scores"]
    assert (score["episodes"], score["successes"]) == (1, 1)
    assert [(row["task"], row["steps"]) for row in rows(out)] == [(TASK, len(shown.actions))]

    [video] = out.rglob("*.mp4")
    with av.open(video) as file:
        first_frame = next(file.decode(video=0)).to_ndarray(format="rgb24")
    upright = shown.observations[0]["observation.images.image"][:, ::-1]
    assert np.abs(first_frame[:, :SIZE].astype(int) - upright).mean() < 4


def test_the_pipeline_trains_on_demonstrations_and_scores_the_policy(raw, tmp_path):
    recipe = ["model=tiny", "batch=2", "steps=2", "compile=false", "precision=float32", "data.held_out=0"]
    recipe += ["policy.robot.view_size=[32, 32]", "policy.robot.canvas=[32, 64]", "policy.sampling_steps=2"]
    suite = [f"tasks=[{TASK}]", "episodes=2", "simulator.steps=20"]
    keys = [f"data.libero.source={raw}", "cluster=null", "train.workers=1", "eval.workers=1"]
    keys += [f"train.set.{key}" for key in recipe] + [f"eval.set.{key}" for key in suite]
    embodia_json("run", "libero", "--out", tmp_path, *(word for key in keys for word in ("--set", key)))
    assert [(row["seed"], row["steps"], row["instruction"]) for row in rows(tmp_path / "eval")] == [
        (seed, 20, "put the cream cheese in the bowl") for seed in (0, 1)
    ]


def test_starting_on_a_terminal_asks_nothing_and_writes_only_into_our_cache(tmp_path):
    places = {name: tmp_path / name for name in ("HOME", "TMPDIR", "EMBODIA_HOME", "PWD")}
    for folder in places.values():
        folder.mkdir()
    inherited = ("PATH", "PYTHONPATH", installation.ASSETS_VARIABLE)
    environment = {name: os.environ[name] for name in inherited if name in os.environ} | places
    program = (
        "import sys; from embodia.simulators.libero import Libero; Libero.check_installation();"
        "assert 'robosuite.utils.log_utils' not in sys.modules"  # it opens /tmp/robosuite.log
    )
    ours, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        cwd=places["PWD"],
        check=True,
        timeout=180,
        **streams,
    )
    os.write(terminal, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(ours, 4096)
    # Where colorama is installed, it resets the terminal's colours at exit, which shows nothing.
    assert shown.replace(b"\x1b[0m", b"") == b"end"
    os.close(ours)
    os.close(terminal)
    written = {path.relative_to(tmp_path).parts[:2] for path in tmp_path.glob("*/*")}
    assert written == {("EMBODIA_HOME", "cache")}
