"""This module translates between another project's client and a policy, or refuses to."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from embodia.datasets.card import FLIPPED_AXES
from embodia.embodiment import REVERSED_AXES, Camera, Embodiment
from embodia.policies.profile import Flip, Profile
from embodia.policies.remote import Malformed, messages
from embodia.realtime import motion
from embodia.serving import client_fit, clients
from embodia.serving.clients import Client
from embodia.serving.settings import ClientSettings

_SIDES = ("left", "right")
_CAMERAS_OF_LIBERO_CARD = {"agentview", "eye_in_hand"}
_FLIP_OF_AXES: dict[frozenset[int], Flip] = {
    frozenset(FLIPPED_AXES.get(flip, ())): flip for flip in ("none", "vertical", "horizontal", "both")
}
_AFTER_HALF_TURN: dict[Flip, Flip] = {
    "none": "both",
    "vertical": "horizontal",
    "horizontal": "vertical",
    "both": "none",
}


def refusal(client: Client, policy: Embodiment, is_vouched_for: bool) -> str | None:
    """Return why a client must not get this policy's actions, and how to go on, or None if it may."""
    conflicts = client_fit.conflicts(client, policy)
    if conflicts:
        return f"The policy cannot drive {client.title}: {'; '.join(conflicts)}. {client.advice}"
    doubts = [] if is_vouched_for else client_fit.doubts(client, policy)
    if doubts:
        return (
            f"The policy may not fit {client.title}: {'; '.join(doubts)}. "
            f"If you know that it does, serve it with --client {client.name}."
        )
    return None


class Adapter:
    """An adapter serves one connection of a client that `refusal` lets through.

    If the client's keys are the policy's own, it may be any program that was written for this server. With
    `has_own_keys`, its pictures and the length of its replies therefore stay as they are.
    """

    def __init__(
        self,
        client: Client,
        policy: Embodiment,
        profile: Profile,
        settings: ClientSettings,
        has_own_keys: bool,
    ) -> None:
        self.client = client
        self.notes: list[str] = []  # for the server's log
        self._policy = policy
        self._profile = profile
        self._settings = settings
        self._has_own_keys = has_own_keys
        self._to_client = client_fit.conversion(policy.action, client.action)
        if client is clients.DROID and policy.action[0].unit.endswith("/s"):
            self._note(
                f"warning: The policy's velocities are in {policy.action[0].unit}, and the client takes "
                "DROID's commands from -1 to 1. Check that the training data held those commands."
            )

    def request(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Return a request with the pictures and the state under our keys, as in the training data."""
        translated = dict(message) if self._has_own_keys else {**message, **self._pictures(message)}
        if self._policy.state:
            pieces = [messages.vector(message, key, size) for key, size in self.client.state_keys.items()]
            to_policy = client_fit.conversion(self.client.state, self._policy.state)
            translated[messages.STATE] = to_policy(np.concatenate(pieces))
        return translated

    def from_client(self, actions: np.ndarray) -> np.ndarray:
        """Turn the client's actions, [steps, action_dim], into the policy's."""
        return self._to_client.inverse(actions)

    def reply(self, chunk: np.ndarray, steps: int) -> np.ndarray:
        """Return the client's actions for a whole chunk, of which any other client would get `steps`."""
        client = self.client
        if self._has_own_keys:
            if steps < client.steps:
                self._note(
                    f"warning: A reply has {steps} actions, and {client.title} needs {client.steps}. "
                    f"If that is what connects, serve with --client {client.name}."
                )
            return self._to_client(chunk[:steps])
        wanted = client.steps if client.refuses_more_steps else max(steps, client.steps)
        actions = self._to_client(chunk[:wanted])
        if len(actions) < wanted:
            self._note(
                f"warning: The client needs {wanted} actions and the policy predicts {len(actions)}, so the "
                f"rest hold the robot still. Let the client ask again after {len(actions)}."
            )
        still = motion.holding(client.action, actions[-1])
        return np.concatenate([actions, np.tile(still, (wanted - len(actions), 1))])

    def _pictures(self, message: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return a picture for each of the policy's cameras. One that has no source is black."""
        sent = self.client.pictures(message)
        sources = self._sources(list(sent))
        self._take_notes(sources)
        pictures = {}
        for camera in self._policy.cameras:
            source = sources.get(camera.name)
            picture = sent[source] if source else np.zeros_like(next(iter(sent.values())))
            picture = np.flip(self._unpadded(picture, camera), FLIPPED_AXES.get(self._flip(camera), ()))
            pictures[f"observation/{camera.name}"] = np.ascontiguousarray(picture)
        return pictures

    def _sources(self, sent: Sequence[str]) -> dict[str, str]:
        """Return the key of the picture for each camera: the user's choice, its namesake, or one like it."""
        by_name = {key.rpartition("/")[2]: key for key in sent}
        sources = {}
        for camera in self._policy.cameras:
            chosen = self._settings.cameras.get(camera.name)
            if chosen and chosen not in by_name:
                raise Malformed(
                    f"client.cameras.{camera.name} is {chosen}, and the client sends {', '.join(by_name)}."
                )
            if (chosen or camera.name) in by_name:
                sources[camera.name] = by_name[chosen or camera.name]
        for camera in self._policy.cameras:
            alike = [key for key in sent if _is_alike(key, camera)]
            unused = [key for key in alike if key not in sources.values()]
            # Another view of the scene is nearer to the training data than a black picture. A wrist's is not.
            candidates = unused or ([] if camera.view == "wrist" else alike)
            if camera.name not in sources and candidates:
                sources[camera.name] = candidates[0]
        return sources

    def _unpadded(self, picture: np.ndarray, camera: Camera) -> np.ndarray:
        """Cut off the black bars around a picture of the client's usual shape, or of the training data's."""
        trained = self._profile.cameras.get(camera.name)
        shapes = [self.client.camera_size, *([trained.size] if trained else [])]
        return min((_without_bars(picture, shape) for shape in shapes), key=np.size)

    def _flip(self, camera: Camera) -> Flip:
        """Return the flip that turns the client's picture as the training data's are turned."""
        if self._settings.flip:
            return self._settings.flip
        if camera.orientation:
            return _FLIP_OF_AXES[REVERSED_AXES[camera.orientation] ^ REVERSED_AXES[self.client.orientation]]
        if self.client is not clients.LIBERO:
            return "none"
        # The policy does not say. The example turns LIBERO's pictures by 180 degrees, as its ports do too.
        trained = self._profile.cameras.get(camera.name)
        if trained and self._profile.format:
            return _AFTER_HALF_TURN[trained.flip] if self._profile.format == "robomimic" else trained.flip
        return _AFTER_HALF_TURN["vertical"] if camera.name in _CAMERAS_OF_LIBERO_CARD else "none"

    def _take_notes(self, sources: Mapping[str, str]) -> None:
        """Say which picture each camera gets, and warn of those that the client does not have."""
        routes = [
            f"{camera.name} from {sources[camera.name]} (flip: {self._flip(camera)})"
            for camera in self._policy.cameras
            if camera.name in sources
        ]
        self._note(f"Answering {self.client.title}. Cameras: {', '.join(routes) or 'none'}.")
        for camera in self._policy.cameras:
            if camera.name not in sources:
                self._note(f"warning: The client has no camera for {camera.name}, so that picture is black.")
        repeated = {source for source in sources.values() if list(sources.values()).count(source) > 1}
        for source in sorted(repeated):
            self._note(f"warning: The client lacks a camera, so the policy sees {source} in its place too.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _is_alike(key: str, camera: Camera) -> bool:
    """Tell whether a client's picture can serve for a camera. Of two wrists, it must be the same one."""
    if clients.is_wrist(key) != (camera.view == "wrist"):
        return False
    side = next((side for side in _SIDES if f"{side}_wrist" in key), None)
    return side is None or side in camera.name.lower()


def _without_bars(picture: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Undo openpi's `resize_with_pad` of a picture that had this shape, if its bars are there."""
    height, width = picture.shape[:2]
    ratio = max(shape[0] / height, shape[1] / width)
    inner_height, inner_width = (max(int(side / ratio), 1) for side in shape)
    top = (height - inner_height) // 2
    left = (width - inner_width) // 2
    inner = picture[top : top + inner_height, left : left + inner_width]
    return inner if np.count_nonzero(inner) == np.count_nonzero(picture) else picture
