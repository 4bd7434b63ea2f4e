import pytest

from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.schema import Schema
from embodia.training.recipe import Recipe

RECIPE = "model: tiny\nbatch: 4\nsteps: 2\noptimizer:\n  lr: 1e-4\npolicy:\n  chunk: 8\n"
BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
# An earlier test may have raised Python's recursion limit, as torch.compile leaves it at 2,000.
TOO_DEEP = "a: " + "[" * 10_000


def load(tmp_path, text, *assignments):
    (tmp_path / "recipe.yaml").write_bytes(text.encode())
    return settings.load("recipe", tmp_path / "recipe.yaml", Recipe, settings.parse_overrides(assignments))


def test_a_file_from_windows_means_what_its_writer_meant(tmp_path):
    assert load(tmp_path, "\ufeff" + RECIPE.replace("\n", "\r\n")).optimizer.lr == 0.0001


def test_plain_values_mean_what_they_look_like(tmp_path):
    words = ["1e-4", "2E3", "010", "no", "true", "12:30", "2026-01-02", "~/data", "~", "1_000", "-.5"]
    parsed = settings.parse_overrides([f"{n}={word}" for n, word in enumerate(words)])
    assert [*parsed.values()] == [
        0.0001,
        2000,
        10,
        "no",
        True,
        "12:30",
        "2026-01-02",
        "~/data",
        None,
        1000,
        -0.5,
    ]
    assert load(tmp_path, RECIPE.replace("steps: 2", "steps: 1e4")).steps == 10_000


def test_a_file_is_found_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load(tmp_path, RECIPE) == settings.load("recipe", "~/recipe.yaml", Recipe)


def test_overrides_reach_nested_keys(tmp_path):
    recipe = load(tmp_path, RECIPE, "policy.robot.canvas=[32, 48]", "optimizer.lr=3e-4")
    assert (recipe.policy.robot.canvas, recipe.policy.chunk, recipe.optimizer.lr) == ((32, 48), 8, 0.0003)


@pytest.mark.parametrize(
    ("text", "assignments", "message"),
    [
        (RECIPE + "  chnuk: 4\n", [], r"recipe.yaml, line 8: policy.chnuk: .*Did you mean 'chunk'"),
        (RECIPE.replace("4\ns", "many\ns"), [], r"line 2: batch: .*integer"),
        (RECIPE.replace("chunk: 8", "chunk: 6"), [], r"line 7: policy.chunk: .*multiple of 4"),
        (RECIPE.replace("steps: 2\n", ""), [], r"steps: this key is required"),
        (RECIPE + "  type: cosmos\n", [], r"line 8: policy.type: .*Did you mean 'cosmos3'"),
        (RECIPE.replace("batch: 4", "batch: true"), [], r"line 2: batch: give a number"),
        (RECIPE + "  robot: {view_size: [8, true]}", [], r"line 8: policy.robot.view_size.1: give a number"),
        (RECIPE.replace("tiny", "2026"), [], r"line 1: model: .*in quotes"),
        (RECIPE + "  type: [1]\n", [], r"no policy type"),
        (RECIPE + "  3: 4\n", [], r"policy.3: there is no such key"),
        (RECIPE + "batch: 8\n", [], r"line 8: 'batch' is given twice"),
        ("a: [1\nb: 2", [], r"line 2: this is not valid YAML"),
        (BOMB, [], r"recipe.yaml, line \d+: its aliases"),
        (BOMB.replace("[", "{<<: [").replace("]", "]}"), [], r"line \d+: its aliases"),
        ("a: 1\nb: &b [*b]", [], r"line 2: its aliases"),
        (TOO_DEEP, [], r"line 1: .*nested"),
        ("a: 1\nb: !!int x", [], r"line 2: this is not valid YAML"),
        ("a: 1\nb: \x00", [], r"line 2: .*UTF-8"),
        ("", [], r"key: value"),
        (RECIPE, ["optimiser.lr=1"], r"overridden: optimiser: .*Did you mean 'optimizer'"),
        (RECIPE, ["batch.size=1"], r"'batch' has no keys"),
        (RECIPE, ["batch"], r"key=value"),
        (RECIPE, ["objective=null"], r"objective: give a section of `key: value` lines$"),
        (RECIPE, ["optimizer=0.001"], r"optimizer: give a section"),
        (RECIPE, ["batch=0"], r"batch: give a number greater than 0$"),
        (RECIPE, ["batch=1e9"], r"batch: give a number of at most 1048576$"),
        (RECIPE, ["compile=maybe"], r"compile: give true or false$"),
        (RECIPE, ["precision=fp16"], r"precision: give 'float32' or 'bfloat16'$"),
        (RECIPE, ["data.tasks=fold"], r"data.tasks: give a list in brackets$"),
        (RECIPE, ["optimizer.betas=[0.9]"], r"optimizer.betas.1: this item is missing$"),
        (RECIPE, ["optimizer.betas=[0, 0, 0]"], r"optimizer.betas: give at most 2 of them$"),
        (RECIPE, ["policy.modes={dreaming: 1}"], r"policy.modes.dreaming: give 'policy', "),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, assignments, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text, *assignments)


def test_a_key_with_several_forms_names_them_all():
    class Captioned(Schema):
        caption: str | tuple[str, ...]

    with pytest.raises(InputError, match=r"^here: caption: give a text, or a list in brackets$"):
        settings.validate({"caption": None}, {}, Captioned, lambda _: "here")
