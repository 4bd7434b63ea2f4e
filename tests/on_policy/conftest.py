import pytest
import torch
import yaml

from tests import plug_ins

RECIPE = {
    "objective": {"type": "ppo", "noise": 0.05, "reward": "simulator", "discount": 0.5, "epochs": 2},
    "rollout": {"episodes": 8, "eval_episodes": 10},
    "optimizer": {"lr": 1e-3, "decay_steps": 100_000},
    "batch": 40,
    "steps": 12,
    "compile": False,
}


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """A folder with a recipe and an untrained policy that can explore, whose plug-ins are installed."""
    folder = tmp_path_factory.mktemp("toys")
    module = "tests.on_policy.toys"
    simulators = {"watched": f"{module}:Watched", "luck": f"{module}:Luck"}
    policies = {"exploring": f"{module}:ExploringSettings"}
    with plug_ins.installed(folder / "site", simulators=simulators, policies=policies):
        from tests.on_policy.toys import ExploringSettings, Watched

        (folder / "site/tests").symlink_to(plug_ins.ROOT / "tests")  # for other processes
        settings = ExploringSettings()
        torch.manual_seed(0)
        settings._save(settings.network(Watched.embodiment), Watched.embodiment, folder / "model")
        (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
        yield folder


@pytest.fixture
def suite(tmp_path):
    """A suite whose simulator logs its blocks in the test's folder."""
    keys = {"tasks": ["watched:target"], "simulator": {"folder": str(tmp_path)}}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(keys))
    return tmp_path / "suite.yaml"
