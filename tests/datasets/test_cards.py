import numpy as np
import pytest

from embodia.datasets.card import load_card
from embodia.errors import InputError
from embodia.platform import plugins
from embodia.platform.config import settings


def test_at_least_twenty_cards_ship_and_each_names_a_reader():
    cards = [load_card(name) for name in settings.builtins("card")]
    assert len(cards) >= 20
    assert {card.format for card in cards} <= plugins.available("readers").keys()


def test_all_forms_of_droid_are_one_embodiment():
    names = ("droid", "droid-raw", "droid-lerobot", "cosmos3-droid")
    assert len({load_card(name).embodiment for name in names}) == 1


def test_columns_are_taken_from_their_place_in_a_stream():
    numbers = {"steps/action": np.arange(15)[None], "steps/observation/state": np.arange(13)[None]}
    assert load_card("nyu-franka-play").columns(numbers)["action"].tolist() == [[7, 8, 9, 10, 11, 12, 13]]


def test_a_part_is_overridden_by_its_name():
    card = load_card("droid").overridden({"action.gripper.open": 1, "action.gripper.closed": 0})
    assert (card.action[1].open, card.state[1].open) == (1, 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pictures.color": "bgr"}, "pictures.color: there is no such key. Did you mean 'colour'?"),
        ({"action.griper.open": 1}, "Did you mean 'gripper'?"),
        ({"fps.low": 1}, "'fps' has no keys"),
        ({"fps": -1}, "fps: give a number of at least 0.001"),
    ],
)
def test_a_wrong_override_is_explained(overrides, message):
    with pytest.raises(InputError) as error:
        load_card("droid").overridden(overrides)
    assert message in str(error.value)
