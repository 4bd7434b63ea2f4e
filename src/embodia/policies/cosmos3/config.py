"""This module defines the `policy` section of a Cosmos3 recipe."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from embodia.datasets import limits
from embodia.datasets.windows import WindowShape
from embodia.policies import Exported, PolicySettings
from embodia.policies.augment_settings import Augment
from embodia.policies.chunks import RealTimeChunking
from embodia.schema import Schema

Mode = Literal["policy", "forward_dynamics", "inverse_dynamics", "video"]
CanvasSide = Annotated[limits.Side, Field(multiple_of=16)]  # a canvas holds whole latents, of 16 pixels each

_LARGEST_LORA_RANK = 2**16

# These are the files of a diffusers folder that a policy reads.
MODEL_FILES = (
    "transformer/*.json",
    "transformer/*.safetensors",
    "vae/*.json",
    "vae/*.safetensors",
    "text_tokenizer/*",
    Exported.FILE,
)


class RobotSettings(Schema):
    """These settings say how the model sees one embodiment. What is left out follows from the data."""

    domain: NonNegativeInt | None = None
    """Which of the model's 32 sets of action heads the robot uses. By default, it keeps the one that it has
    in the starting checkpoint, or else gets NVIDIA's for such a robot, or else an unused one."""

    cameras: tuple[str, ...] | None = None
    """The cameras that the model sees, in the order in which they are laid on the canvas. By default it sees
    all. Of three, the odd one out then comes first, and otherwise wrist cameras come last."""

    view_size: tuple[limits.Side, limits.Side] | None = None
    """The height and width, in pixels, to which each camera's picture is resized. By default, that is the
    size of the first camera. The cost of a step grows with the pixels."""

    canvas: tuple[CanvasSide, CanvasSide] | None = None
    """The height and width, in pixels, of the one picture on which all cameras are laid out. Both are
    multiples of 16. By default, it is the nearest of the sizes that NVIDIA trained on."""

    framing: str | None = None
    """The prompt's sentences that describe the layout of the cameras. By default, they follow from the number
    and the kind of the cameras."""

    prompt: Literal["json", "plain"] = "json"
    """The form of the prompt. NVIDIA trains with `json`, and its released Nano DROID policy expects
    `plain`."""

    state_row: bool = True
    """Whether the model sees the robot's present state, as a token before the actions."""

    normalise: bool = True
    """Whether states and actions are scaled so that their 1% and 99% quantiles become -1 and 1. A robot that
    the starting checkpoint was trained for keeps the normalisation that it has there."""

    rot6d: bool | None = None
    """Whether the model sees rotations in the 6D representation. By default, it does so where poses are
    relative."""

    relative_poses: bool | None = None
    """Whether each hand's poses are given relative to its pose at the start of the window. By default, they
    are for the hand-held grippers `umi` and `genrobot_grippers`."""

    ALWAYS_STORED = (
        "domain",
        "cameras",
        "view_size",
        "canvas",
        "framing",
        "prompt",
        "state_row",
        "normalise",
        "rot6d",
        "relative_poses",
    )


class Cosmos3Config(PolicySettings):
    """These keys configure Cosmos3. The defaults are NVIDIA's, where its recipes agree."""

    type: str = "cosmos3"
    chunk: int = Field(16, gt=0, le=limits.LONGEST_WINDOW, multiple_of=4)
    """The number of actions in one prediction. It is a multiple of 4, because one latent frame covers four
    pictures."""

    pad_windows: bool = False
    """Whether windows may run over an episode's end, by repeating its last row. Turn this on if episodes are
    short, or if their last steps matter."""

    robot: RobotSettings = RobotSettings()
    """How the model sees a robot. These settings apply to every data set that `robots` does not name."""

    robots: dict[str, RobotSettings] = Field(default_factory=dict)
    """Settings with the keys of `robot`, by the name of a data set's folder or of its robot. They replace all
    of `robot` for that data set."""

    modes: dict[Mode, PositiveFloat] = Field({"policy": 1}, min_length=1)
    """What the samples teach, with the weight of each mode in a random choice. `policy` predicts actions and
    video, `forward_dynamics` video from actions, `inverse_dynamics` actions from video, and `video` video
    alone."""

    augment: Augment = False
    """How pictures are augmented. `true` is NVIDIA's DROID setting, `{crop: 0.95, colour: 1}`. One draw
    serves all frames and cameras of a window. With augmentation, latents are not cached."""

    prompt_dropout: float = Field(0.1, ge=0, le=1)
    """The share of the samples that train without their prompt, which classifier-free guidance needs."""

    action_lr_factor: PositiveFloat = 5
    """The action heads learn at this multiple of `optimizer.lr`."""

    reset_action_heads: bool | None = None
    """Whether the action heads start afresh. By default they do, as in NVIDIA's recipes, unless the model is
    one of Embodia's checkpoints or exports. Set it to false to continue one of NVIDIA's released policies."""

    lora_rank: int | None = Field(None, gt=0, le=_LARGEST_LORA_RANK)
    """The rank of LoRA on the generator's four attention projections, with an alpha of twice the rank. The
    action heads train too, and the rest stays frozen. By default, the whole generator trains."""

    actions_see_future: bool = True
    """Whether the actions and the present frame attend to the predicted future frames in the mode `policy`.
    If they do not, acting can leave those frames out and still give the same actions."""

    max_delay: NonNegativeInt = 0
    """Trains the policy for real-time chunking, with answers that come up to this many steps late. It must be
    below `chunk`. With 0, late answers are joined by guidance, which needs no training."""

    prompt_cache_gib: NonNegativeFloat = 8
    """If the reasoner's output for every possible prompt fits in this many GiB, it is computed once and kept
    on the device, and the reasoner is freed. The estimate assumes 3.6 characters a token."""

    cache_latents: bool = True
    """Whether each window's latents are kept under `EMBODIA_HOME/cache`, so that later passes need neither
    the videos nor the VAE. They are kept only without augmentation, and if they fit in half of the free
    disk."""

    cache_pictures: bool = True
    """Whether frames are kept under `EMBODIA_HOME/cache` once they are decoded and resized, at 3 bytes a
    pixel. A data set is cached only if `view_size` is smaller than its recordings, and if all of it fits in
    what the latents leave of half of the free disk."""

    SPEED_KEYS = ("prompt_cache_gib", "cache_latents", "cache_pictures")

    sampling_steps: int = Field(30, gt=0, le=limits.MOST_SAMPLING_STEPS)
    """The number of denoising steps for each chunk when acting. Fewer are faster."""

    guidance: PositiveFloat = 1
    """The scale of classifier-free guidance when acting. 1 turns it off, and any other value doubles the work
    of a guided step."""

    guide_above: NonNegativeInt = 0
    """Guidance applies only at timesteps above this one. They run from 1000, which is pure noise, down to
    0."""

    execute: PositiveInt | None = None
    """How many actions of each chunk the robot carries out before it asks again. By default, it carries out
    all."""

    action_only: bool | None = None
    """Whether acting leaves out the future frames, which is much faster. By default, it does so if
    `actions_see_future` is false. Any other policy then acts differently, so evaluate it first."""

    real_time_chunking: RealTimeChunking = "auto"
    """How a chunk that arrives late is joined to the one that is playing. `guided` steers the sampler towards
    the previous chunk, `trained` needs a policy that was trained with `max_delay`, and `none` ignores the
    previous chunk. `auto` is `trained` for such a policy, and otherwise `guided`."""

    INFERENCE_KEYS = (
        "sampling_steps",
        "guidance",
        "guide_above",
        "execute",
        "action_only",
        "real_time_chunking",
    )

    ALWAYS_STORED = (
        "type",
        "chunk",
        "pad_windows",
        "robot",
        "robots",
        "modes",
        "augment",
        "prompt_dropout",
        "action_lr_factor",
        "reset_action_heads",
        "lora_rank",
        "prompt_cache_gib",
        "cache_latents",
        "sampling_steps",
        "guidance",
        "guide_above",
        "execute",
    )

    @model_validator(mode="after")
    def _check_execute(self) -> Self:
        if self.execute and self.execute > self.chunk:
            raise ValueError(f"`execute` is {self.execute}, and a chunk has only {self.chunk} actions")
        return self

    @model_validator(mode="after")
    def _check_delay(self) -> Self:
        if self.max_delay >= self.chunk:
            raise ValueError(f"`max_delay` is {self.max_delay}. It must be below the chunk's {self.chunk}")
        if self.real_time_chunking == "trained" and not self.max_delay:
            raise ValueError(
                "`real_time_chunking` is trained, which needs a policy that was trained with a `max_delay`. "
                "Choose guided"
            )
        return self

    @property
    def window(self) -> WindowShape:
        return WindowShape(past=0, future=self.chunk, actions=self.chunk, padded=self.pad_windows)

    @property
    def reuses_latents(self) -> bool:
        """Whether latents are cached, which needs a window's pictures to be the same each time."""
        return self.cache_latents and not self.augment

    @property
    def samples_actions_only(self) -> bool:
        """Whether acting leaves out the tokens of the future frames."""
        return not self.actions_see_future if self.action_only is None else self.action_only

    def hides_future(self, mode: Mode) -> bool:
        """Tell whether the future frames are hidden from the actions. Inverse dynamics must read them."""
        return mode == "policy" and not self.actions_see_future

    def robot_called(self, *names: str) -> RobotSettings:
        """Return the settings under the first of `names` that `robots` has, or else `robot`."""
        return next((self.robots[name] for name in names if name in self.robots), self.robot)
