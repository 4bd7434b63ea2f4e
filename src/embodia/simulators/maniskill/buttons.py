"""This module defines PressButtons, a task of two steps that only the picture tells.

A card on the table names one of three buttons in writing. Once that button is pressed, the card names
another. Importing the module registers the task, so import it only after a Vulkan driver is chosen.

Lengths are in metres. The robot faces along x, and z points up from the table.
"""

from typing import Any

import numpy as np
import sapien
import torch
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.sensors.camera import CameraConfig
from mani_skill.utils.building import actors
from mani_skill.utils.registration import register_env
from mani_skill.utils.sapien_utils import look_at
from mani_skill.utils.scene_builder.table import TableSceneBuilder
from mani_skill.utils.structs import Pose
from PIL import Image, ImageDraw, ImageFont

from embodia.simulators.maniskill.subtasks import BUTTONS

_PRESSES = 2
_COLOURS = {"red": (0.8, 0.02, 0.02, 1), "green": (0.02, 0.6, 0.02, 1), "blue": (0.02, 0.08, 0.8, 1)}
# The buttons form a triangle, so that the way from one to another never leads over the third.
_PLACES = {"red": (0.01, -0.11), "green": (-0.1, 0), "blue": (0.01, 0.11)}
_BUTTON_HALF_SIZE = (0.035, 0.035, 0.015)
_TRAVEL = 0.012  # how far a pressed button sinks
_PRESSING_HEIGHT = 0.045  # of the point between the fingers, when their tips are about to touch a button
_SHIFT = 0.02  # the most by which a button or the card lies off its place, along each axis

_CARD_PLACE = (0.18, 0)  # in front of the buttons, where the arm never hides it
_CARD_HALF_SIZE = (0.065, 0.15)
_CARD_TURN = 0.2  # radians, at most
_CARD_PIXELS = (208, 96)
_FONT_PIXELS = 58
_ON_THE_TABLE = 0.001
_INSIDE_THE_TABLE = -0.02
_FACING_UP = sapien.Pose(q=[0.5**0.5, 0, -(0.5**0.5), 0])  # SAPIEN's planes face along x


@register_env("PressButtons-v1", max_episode_steps=50)
class PressButtons(BaseEnv):
    """The arm must press the two buttons that the card names in turn. A wrong press cannot be undone."""

    SUPPORTED_ROBOTS = ("panda",)
    SUPPORTED_REWARD_MODES = ("sparse", "none")

    def __init__(self, *arguments: Any, robot_uids: str = "panda", **options: Any) -> None:
        super().__init__(*arguments, robot_uids=robot_uids, **options)

    @property
    def _default_sensor_configs(self) -> list[CameraConfig]:
        return [CameraConfig("base_camera", look_at((0.42, 0, 0.46), (0.06, 0, 0.03)), 128, 128, 0.9)]

    @property
    def _default_human_render_camera_configs(self) -> CameraConfig:
        return CameraConfig("render_camera", look_at((0.7, 0.3, 0.6), (0, 0, 0.15)), 512, 512, 1)

    def _load_agent(self, options: dict[str, Any]) -> None:
        super()._load_agent(options, sapien.Pose(p=[-0.615, 0, 0]))

    def _load_scene(self, options: dict[str, Any]) -> None:
        self._table = TableSceneBuilder(self)
        self._table.build()
        self.buttons = [self._build_button(name) for name in BUTTONS]
        self._cards = [self._build_card(name) for name in BUTTONS]
        # `_order` lists the numbers of the buttons to press in each scene, of which `_presses` are done.
        self._order = torch.zeros((self.num_envs, _PRESSES), dtype=torch.long, device=self.device)
        self._presses = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self._has_failed = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)

    def _build_button(self, name: str) -> Any:
        pose = sapien.Pose([*_PLACES[name], _BUTTON_HALF_SIZE[2]])
        return actors.build_box(
            self.scene, _BUTTON_HALF_SIZE, _COLOURS[name], f"{name}_button", "kinematic", initial_pose=pose
        )

    def _build_card(self, name: str) -> Any:
        material = sapien.render.RenderMaterial(roughness=1)
        material.base_color_texture = sapien.render.RenderTexture2D(
            _written(name.upper()), "R8G8B8A8Unorm", mipmap_levels=3, srgb=True
        )
        half_depth, half_width = _CARD_HALF_SIZE
        builder = self.scene.create_actor_builder()
        builder.add_plane_visual(_FACING_UP, (1, half_width, half_depth), material)
        builder.set_initial_pose(sapien.Pose([*_CARD_PLACE, _INSIDE_THE_TABLE]))
        return builder.build_kinematic(f"{name}_card")

    def _initialize_episode(self, env_idx: torch.Tensor, options: dict[str, Any]) -> None:
        self._table.initialize(env_idx)
        rng = self._batched_episode_rng[env_idx]  # each scene draws from its own seed
        order = rng.uniform(size=len(BUTTONS)).argsort(axis=1)[:, :_PRESSES]
        self._order[env_idx] = torch.as_tensor(order, device=self.device)
        self._presses[env_idx] = 0
        self._has_failed[env_idx] = False

        def near(place: tuple[float, float], height: float) -> torch.Tensor:
            shifted = place + rng.uniform(-_SHIFT, _SHIFT, 2)
            return self._tensor(np.insert(shifted, 2, height, axis=1))

        for name, button in zip(BUTTONS, self.buttons, strict=True):
            button.set_pose(Pose.create_from_pq(near(_PLACES[name], _BUTTON_HALF_SIZE[2])))
        position = near(_CARD_PLACE, 0)
        half_turn = rng.uniform(-_CARD_TURN, _CARD_TURN, 1) / 2
        turn = self._tensor(np.cos(half_turn) * [1, 0, 0, 0] + np.sin(half_turn) * [0, 0, 0, 1])
        for number, card in enumerate(self._cards):
            position[:, 2] = self._card_height(number)[env_idx]
            card.set_pose(Pose.create_from_pq(position, turn))

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def _card_height(self, number: int) -> torch.Tensor:
        """Return the height of a button's card in each scene. At most one card is in sight."""
        is_shown = (self.named_button() == number) & (self._presses < _PRESSES)
        return torch.where(is_shown, _ON_THE_TABLE, _INSIDE_THE_TABLE)

    def named_button(self) -> torch.Tensor:
        """Return the number of the button to press now in each scene, or of the last once both are done."""
        return self._order.gather(1, self._presses.clamp(max=_PRESSES - 1)[:, None])[:, 0]

    def _after_control_step(self) -> None:
        """Sink a button that the hand has come down on, and show the next card if it was the right one."""
        if self.gpu_sim_enabled:
            self.scene._gpu_fetch_all()
        hand = self.agent.tcp.pose.p
        is_pressing = (hand[:, 2] < _PRESSING_HEIGHT) & (self._presses < _PRESSES)
        if not is_pressing.any():
            return
        centres = torch.stack([button.pose.p for button in self.buttons], dim=1)  # [scenes, buttons, 3]
        is_under_hand = (centres - hand[:, None])[..., :2].abs().amax(dim=2) < _BUTTON_HALF_SIZE[0]
        is_up = centres[..., 2] > _BUTTON_HALF_SIZE[2] - _TRAVEL / 2
        is_pressed = is_pressing[:, None] & is_under_hand & is_up
        is_right = is_pressed.gather(1, self.named_button()[:, None])[:, 0]
        self._has_failed |= is_pressed.any(dim=1) & ~is_right
        self._presses += is_right & ~self._has_failed
        for number, (button, card) in enumerate(zip(self.buttons, self._cards, strict=True)):
            _set_height(button, centres[:, number, 2] - _TRAVEL * is_pressed[:, number])
            _set_height(card, self._card_height(number))
        if self.gpu_sim_enabled:
            self.scene._gpu_apply_all()

    def evaluate(self) -> dict[str, torch.Tensor]:
        return {"success": self._presses == _PRESSES, "fail": self._has_failed.clone()}

    def _get_obs_extra(self, info: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {"tcp_pose": self.agent.tcp.pose.raw_pose}


def _set_height(actor: Any, heights: torch.Tensor) -> None:
    pose = actor.pose.raw_pose.clone()
    pose[:, 2] = heights
    actor.set_pose(Pose.create(pose))


def _written(word: str) -> np.ndarray:
    """Return a word in black on white, as the texture of a plane: RGBA uint8 [width, height, 4]."""
    card = Image.new("RGBA", _CARD_PIXELS, "white")
    centre = (card.width / 2, card.height / 2)
    font = ImageFont.load_default(_FONT_PIXELS)
    ImageDraw.Draw(card).text(centre, word, "black", font, anchor="mm", stroke_width=1)
    return np.array(card.transpose(Image.Transpose.TRANSPOSE))
