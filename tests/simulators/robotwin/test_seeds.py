import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from embodia.errors import InputError
from embodia.simulators.robotwin.seeds import SceneSearch, Verdict


def expert(solves, tried, seconds=0):
    def check(scene):
        tried.append(scene)
        time.sleep(seconds)
        return Verdict(solved=solves(scene), cause="no mesh")

    return check


def test_the_episodes_are_the_first_scenes_that_the_expert_solves_in_any_order_of_asking(tmp_path):
    tried = []
    seeds = SceneSearch(tmp_path, "task", expert(lambda scene: scene % 3 != 1, tried))
    assert [seeds.scene_seed(10_000 + n) for n in (3, 0, 2, 1)] == [100_005, 100_001, 100_004, 100_002]
    assert tried == list(range(100_000, 100_006))
    assert seeds.scene_seed(20_000) == 200_000
    assert SceneSearch(tmp_path, "task", None).scene_seed(10_003) == 100_005


def test_workers_share_the_checking(tmp_path):
    tried = []

    def worker(seed):
        return SceneSearch(
            tmp_path, "task", expert(lambda scene: scene != 2, tried, seconds=0.02)
        ).scene_seed(seed)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(worker, range(8))) == [0, 1, 3, 4, 5, 6, 7, 8]
    assert len(tried) == len(set(tried))


def test_a_broken_installation_ends_the_search_and_is_forgotten(tmp_path):
    tried = []
    with pytest.raises(InputError, match=r"50 scenes in a row \(last: no mesh\)"):
        SceneSearch(tmp_path, "task", expert(lambda _: False, tried)).scene_seed(0)
    assert len(tried) == 50
    assert SceneSearch(tmp_path, "task", expert(lambda _: True, [])).scene_seed(0) == 0


def test_a_hundred_never_reaches_into_the_next_ones_scenes(tmp_path):
    with pytest.raises(InputError, match="fewer episodes"):
        SceneSearch(tmp_path, "task", expert(lambda scene: scene % 20 == 0, [])).scene_seed(50)
