"""This module opens a folder of GR00T N1.5: NVIDIA's, LeRobot 0.5's, or one of our exports."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from embodia.datasets.card import Card
from embodia.embodiment import Embodiment, Part
from embodia.errors import InputError
from embodia.policies import Exported, PolicySpec, Precision, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.groot import architecture, folders, lerobot_layout, nvidia_layout
from embodia.policies.groot.architecture import Architecture, EagleFile, ModelFile
from embodia.policies.groot.config import GrootConfig
from embodia.policies.groot.convention import Convention, Inputs, Layout, Quantity
from embodia.policies.groot.model import Network
from embodia.policies.groot.weights import Weights
from embodia.policies.toolkit import Columns, Profile, read_stored, say, stable_dump, width

_FUTURE_TOKENS = "action_head.future_tokens.weight"
_OTHER_EAGLE = "Or set policy.eagle to Isaac-GR00T's folder gr00t/model/backbone/eagle2_hg_model."


@dataclass(frozen=True)
class SavedModel:
    """A saved model is a folder, with the settings that say what its files leave out."""

    folder: Path
    layout: Layout
    settings: GrootConfig

    @classmethod
    def at(cls, folder: Path, name: str, settings: GrootConfig) -> "SavedModel":
        """Open the folder that the user calls `name`, or refuse it if it holds another model."""
        layout = folders.layout_of(folder)
        if layout is None:
            raise InputError(
                f"{name} is not GR00T N1.5. Give {architecture.PUBLISHED_NAME}, or a checkpoint of it from "
                "Isaac-GR00T or LeRobot 0.5. For N1.7 use the recipe `groot`."
            )
        if layout == "lerobot" and (settings.data_config or settings.state or settings.action):
            raise InputError(
                f"{name} comes from LeRobot, which normalises whole vectors in one way. Leave out "
                "policy.data_config, policy.state and policy.action."
            )
        return cls(folder, layout, settings)

    @cached_property
    def exported(self) -> Exported | None:
        """What our export recorded, if this is one."""
        file = self.folder / Exported.FILE
        return read_stored(file, Exported) if file.exists() else None

    @cached_property
    def lerobot_config(self) -> lerobot_layout.PolicyFile | None:
        """LeRobot's configuration, if the folder has that layout."""
        if self.layout == "nvidia":
            return None
        return architecture.read(self.folder / folders.CONFIG, lerobot_layout.PolicyFile)

    @property
    def _eagle_name(self) -> str:
        config = self.lerobot_config
        default = config.tokenizer_assets_repo if config else architecture.PUBLISHED_EAGLE_NAME
        return self.settings.eagle or default

    @cached_property
    def eagle(self) -> BaseModelRef | None:
        """The backbone's sizes and tokenizer, which only our exports hold themselves."""
        if (self.folder / folders.EAGLE).is_dir():
            return None
        try:
            eagle = BaseModelRef.find(self._eagle_name, folders.EAGLE_FILES)
        except InputError as error:
            raise InputError(f"{error} {_OTHER_EAGLE}") from error
        missing = [name for name in folders.EAGLE_FILES if not (eagle.folder() / name).exists()]
        if missing:
            raise InputError(f"{self._eagle_name} has no {missing[0]}. Copy it again. {_OTHER_EAGLE}")
        return eagle

    @cached_property
    def sizes(self) -> Architecture:
        """The network's sizes. Those of the published parts are known without a download."""
        if self.exported:
            return Convention.model_validate(self.exported.robots[0].convention).architecture
        return Architecture.of(self._model_file(), self._eagle_file())

    def _eagle_file(self) -> EagleFile:
        if (
            not (self.folder / folders.EAGLE).is_dir()
            and self._eagle_name == architecture.PUBLISHED_EAGLE_NAME
        ):
            return architecture.PUBLISHED_EAGLE
        folder = self.eagle.folder() if self.eagle else self.folder / folders.EAGLE
        return architecture.read(folder / folders.CONFIG, EagleFile)

    def _model_file(self) -> ModelFile:
        """Read NVIDIA's config.json, which LeRobot's folder names and does not hold."""
        if self.lerobot_config is None:
            return architecture.read(self.folder / folders.CONFIG, ModelFile)
        base = self.lerobot_config.base_model_path
        if base == architecture.PUBLISHED_NAME:
            return architecture.PUBLISHED
        try:
            folder = BaseModelRef.find(base, (folders.CONFIG,)).folder()
        except InputError:  # it is often a copy of the published model on the machine that trained
            say(
                f"warning: {self.folder} was trained from {base}, which cannot be reached. It is taken for a "
                f"copy of {architecture.PUBLISHED_NAME}. If it is none, mend base_model_path in config.json."
            )
            return architecture.PUBLISHED
        return architecture.read(folder / folders.CONFIG, ModelFile)

    def read_inputs(self, tag: str, robot: Embodiment, sources: Mapping[str, str]) -> Inputs:
        """Match what the folder knows of its robot to `robot`. LeRobot's folders have only one tag."""
        if self.layout == "lerobot":
            return lerobot_layout.read_inputs(self.folder, self.settings, robot, sources)
        return nvidia_layout.read_inputs(self.folder, tag, self.settings, robot, sources)

    def convention(self, inputs: Inputs) -> Convention:
        """Check the weights against the sizes, and return the convention for `inputs`."""
        weights = Weights(self.folder, self.layout)
        sizes = self.sizes if weights.stored_names(_FUTURE_TOKENS) else self.sizes.without_future_tokens()
        weights.check(Network(sizes), sizes.head.max_num_embodiments)
        return Convention(layout=self.layout, architecture=sizes, eagle=self.eagle, inputs=inputs)


def spec_of(settings: GrootConfig, base: BaseModelRef, robot: Robot, convention: Convention) -> PolicySpec:
    """Return the spec of a policy for `robot`, or refuse a robot that the model has no room for."""
    head = convention.architecture.head
    inputs = convention.inputs
    for vector, quantities, room in (
        ("state", inputs.state, head.max_state_dim),
        ("action", inputs.action, head.action_dim),
    ):
        size = sum(quantity.normalised_size for quantity in quantities)
        if size > room:
            raise InputError(
                f"The {vector} has {size} values, and {base.location} takes at most {room}. Leave some parts "
                "out of the card."
            )
    if settings.chunk > head.max_seq_len or not 0 <= inputs.slot < head.max_num_embodiments:
        raise InputError(
            f"{base.location} has no room for chunks of {settings.chunk} under the tag {inputs.tag}. Check "
            "policy.chunk and policy.embodiment_tag."
        )
    robot = robot.model_copy(update={"convention": convention.model_dump(mode="json")})
    return PolicySpec(type=settings.type, settings=stable_dump(settings), base=base, robots=(robot,))


def describe(settings: GrootConfig, location: Path, robot: Card | Embodiment | None) -> PolicySpec:
    """Return the spec of the model at `location`, as it acts without any training here."""
    base = BaseModelRef.find(str(location), folders.FILES)
    saved = SavedModel.at(base.folder(), str(location), settings)
    if saved.exported:
        [ours] = saved.exported.robots
        convention = saved.convention(Convention.model_validate(ours.convention).inputs)
        return spec_of(type(settings).model_validate(saved.exported.settings), base, ours, convention)
    if robot is None:
        raise InputError(
            f"{location} does not say which robot it drives. Add --card with the robot's card, or with the "
            "data set that `embodia ingest` made of its recordings."
        )
    embodiment = robot.embodiment if isinstance(robot, Card) else robot
    sources = {camera.source: camera.name for camera in robot.cameras} if isinstance(robot, Card) else {}
    inputs = saved.read_inputs(_tag_to_act_with(saved, location), embodiment, sources)

    chunk = saved.sizes.head.action_horizon
    execute = min(saved.lerobot_config.n_action_steps, chunk) if saved.lerobot_config else None
    settings = settings.model_copy(update={"chunk": chunk, "execute": execute})
    used = {view.camera for view in inputs.views}
    cameras = tuple(camera for camera in embodiment.cameras if camera.name in used)
    driven = Robot(
        name=embodiment.robot, embodiment=embodiment.model_copy(update={"cameras": cameras}), convention={}
    )
    return spec_of(settings, base, driven, saved.convention(inputs))


def _tag_to_act_with(saved: SavedModel, location: Path) -> str:
    if saved.layout == "lerobot":
        return lerobot_layout.tag_and_slot(saved.folder)[0]
    tags = nvidia_layout.tags_in(saved.folder)
    wanted = saved.settings.embodiment_tag
    if not tags:
        raise InputError(f"{location} has no {folders.METADATA}, which holds its statistics. Copy it again.")
    if wanted in tags or (wanted is None and len(tags) == 1):
        return wanted or tags[0]
    raise InputError(
        f"{location} has statistics for {', '.join(tags)}. Choose one with --set policy.embodiment_tag=TAG, "
        "or fine-tune it for your robot first."
    )


def precision(spec: PolicySpec) -> Precision:
    """Return the precision in which the original acts."""
    if Convention.of(spec).layout == "nvidia":
        return "bfloat16"
    config = architecture.read(spec.base.folder() / folders.CONFIG, lerobot_layout.PolicyFile)
    return "bfloat16" if config.use_bf16 else "float32"


def profile(spec: PolicySpec) -> Profile:
    """Return the ranges of the training data, as far as the model's statistics tell them."""
    inputs = Convention.of(spec).inputs
    robot = spec.robots[0].embodiment
    return Profile(state=_columns(inputs.state, robot.state), action=_columns(inputs.action, robot.action))


def _columns(quantities: tuple[Quantity, ...], parts: tuple[Part, ...]) -> Columns:
    numbered = Columns.numbered(parts)
    in_order = sorted(quantities, key=lambda quantity: quantity.start)
    low = tuple(value for quantity in in_order for value in quantity.statistics.get("min", ()))
    high = tuple(value for quantity in in_order for value in quantity.statistics.get("max", ()))
    is_whole = len(low) == len(high) == width(parts) > 0
    return Columns(names=numbered.names, low=low, high=high) if is_whole else numbered
