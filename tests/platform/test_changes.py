from embodia.platform.storage.changes import describe


def test_a_difference_is_narrowed_to_its_keys_and_said_in_words():
    before = {"action": [{"name": "arm", "unit": None}], "cameras": [{"name": "a"}, {"name": "b"}], "fps": 1}
    now = {"action": [{"name": "arm", "unit": "rad"}], "cameras": [{"name": "a"}], "fps": 2}
    assert describe(before, now) == (
        "its action.0.unit was not set, and is now rad; its cameras was a, b, and is now a"
    )
    assert describe(before, before) == ""
