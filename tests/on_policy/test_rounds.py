"""The choice of episodes, their division over workers and ranks, and the transport of weights."""

from collections import Counter

import pytest
import torch

from embodia.errors import InputError
from embodia.platform.cluster.objects import Local
from embodia.stages.reinforce import gpus
from embodia.training.on_policy import episodes, minibatches, weights

CELLS = [("a:x", "plain"), ("a:y", "plain"), ("a:z", "plain")]


def test_a_group_shares_its_scene_and_not_its_noise():
    played = [episode for own in episodes.of_round(0, 1, 6, 4, CELLS, []).values() for episode in own]
    assert set(Counter((episode.group, episode.scene_seed) for episode in played).values()) == {4}
    assert len({episode.noise_seed for episode in played}) == 24


def test_small_rounds_come_to_every_cell_alike():
    cells = Counter(cell for number in (1, 2, 3) for cell in episodes.of_round(0, number, 2, 1, CELLS, []))
    assert cells == dict.fromkeys(CELLS, 2)


def test_a_suite_keeps_its_seeds_even_among_those_of_training():
    [played] = episodes.of_round(0, 1, 50, 1, CELLS[:1], [range(390_000_000)]).values()
    assert min(episode.scene_seed for episode in played) >= 390_000_000


@pytest.mark.parametrize(
    ("count", "most", "workers", "sizes"), [(11, 5, 2, [3, 4, 4]), (8, 16, 2, [4, 4]), (1, 5, 4, [1])]
)
def test_blocks_are_even_and_reach_every_worker(count, most, workers, sizes):
    assert list(map(len, episodes.in_blocks(range(count), most, workers))) == sizes


@pytest.mark.parametrize("decisions", [3, 8, 24, 29])
def test_ranks_draw_the_same_minibatches_as_one_rank_from_pieces_of_the_line(decisions):
    def draw(places):
        return list(minibatches.draw(decisions, 8, places, epochs=4, seed=(0, 1)))

    whole, first, second = draw(range(8)), draw(range(4)), draw(range(4, 8))
    assert whole == [a + b for a, b in zip(first, second, strict=True)]
    assert max(map(max, first)) <= min(map(min, second))
    uses = Counter(position for minibatch in whole for position in minibatch)
    assert sorted(uses) == list(range(decisions))
    assert uses.total() == pytest.approx(4 * decisions, abs=4)
    if decisions % 8 == 0:
        assert set(uses.values()) == {4}


def test_weights_arrive_whole_in_any_precision_and_are_a_copy(monkeypatch):
    monkeypatch.setattr(weights, "_BYTES_PER_BUCKET", 20)
    tensors = {"a": torch.randn(3, 5).bfloat16(), "b": torch.randn(4, 2).T, "c": torch.randn(1)}
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    published = weights.publish("first", tensors.items(), Local)
    for tensor in tensors.values():
        tensor.zero_()
    torch.testing.assert_close(dict(published.tensors()), expected, rtol=0, atol=0)
    assert len(set(map(id, published.buckets.values()))) == 3


@pytest.mark.parametrize(
    ("count", "ranks", "for_rollouts", "expected"),
    [
        (0, 2, None, (2, 0, False)),
        (1, None, None, (None, 1, True)),
        (8, None, None, (4, 4, False)),
        (8, 6, None, (6, 2, False)),
        (8, None, 7, (1, 7, False)),
    ],
)
def test_gpus_are_divided(count, ranks, for_rollouts, expected):
    assert gpus.divide(count, ranks, for_rollouts, private=True) == expected


@pytest.mark.parametrize(
    ("count", "ranks", "for_rollouts"), [(8, 8, None), (8, None, 8), (2, 2, 1), (0, 1, 1)]
)
def test_a_side_without_a_gpu_is_refused(count, ranks, for_rollouts):
    with pytest.raises(InputError, match="--rollout-"):
        gpus.divide(count, ranks, for_rollouts, private=True)
