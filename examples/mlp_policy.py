"""This example is a policy: a small network that maps the robot's state to a chunk of actions.

Its model is a folder with two files. `mlp.json` has the sizes, and `model.safetensors` the weights.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from embodia.datasets.windows import Window, Windows, WindowShape
from embodia.embodiment import Embodiment, Situation
from embodia.errors import InputError
from embodia.policies import PolicySettings, PolicySpec, Robot, Unit
from embodia.policies.base_model import BaseModelRef
from embodia.policies.workload import SampleCost, UnitShapes, Workload

CONFIG = "mlp.json"
WEIGHTS = "model.safetensors"

type Sample = tuple[Tensor, Tensor]  # a state, [state_dim], and the actions that follow, [chunk, action_dim]


class MlpSettings(PolicySettings):
    """These are the keys of a recipe's `policy` section. Embodia calls the methods to reach the policy."""

    type: str = "mlp"
    hidden: PositiveInt = 64
    chunk: PositiveInt = 2  # how many actions are predicted at once
    execute: PositiveInt | None = None  # how many of those are carried out; by default, all

    INFERENCE_KEYS = ("execute",)  # `eval` and `serve` take it with --set, and it retrains nothing
    BUILT_IN_MODELS = ("new",)
    LIBRARIES = ("torch",)
    SINGLE_ROBOT_LIBRARIES = ("torch",)
    PRETRAINED_FILES = (CONFIG, WEIGHTS)

    @property
    def window(self) -> WindowShape:
        return WindowShape(past=0, future=0, actions=self.chunk, padded=True)

    def define(self, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
        embodiment = data[0].dataset.embodiment
        if any(windows.dataset.embodiment != embodiment for windows in data):
            raise InputError("An mlp policy drives one robot. Give data sets of one embodiment.")
        if model == "new":
            torch.manual_seed(0)
            self._save(self.network(embodiment), embodiment, run / "base")
            model = str(run / "base")
        start = model if isinstance(model, PolicySpec) else self.from_pretrained(Path(model), None)
        if start is None:
            raise InputError(f"{model} has no {CONFIG}. Give an mlp policy's folder, or the model `new`.")
        sizes = (start.settings["hidden"], start.settings["chunk"], start.robots[0].embodiment)
        if sizes != (self.hidden, self.chunk, embodiment):
            raise InputError(f"{start.base.location} has other sizes or another robot. Start from `new`.")
        return start.model_copy(update={"settings": self.model_dump(mode="json")})

    def workload(
        self,
        model: str | PolicySpec,
        data: Sequence[Windows] | Embodiment,
        dtype: torch.dtype,
        compiled: bool,
    ) -> Workload:
        embodiment = data if isinstance(data, Embodiment) else data[0].dataset.embodiment
        with torch.device("meta"):
            shapes = UnitShapes.of(_unit_of(self.network(embodiment)))
        parameters = shapes.whole.count().all
        activations = self.hidden * torch.float32.itemsize  # bytes for one sample in one layer
        cost = SampleCost(
            flops=6 * parameters,
            other_flops=0,
            loaded=activations,
            encoding=0,
            encoded_together=1,
            outside_blocks=activations,
            shared=0,
            kept=activations,
            products=activations,
            inputs=activations,
            scratch=activations,
        )
        data_sets = 1 if isinstance(data, Embodiment) else len(data)
        return Workload(trained=shapes, frozen=None, total_parameters=parameters, samples=(cost,) * data_sets)

    def build(self, spec: PolicySpec, dtype: torch.dtype) -> "MlpPolicy":
        return MlpPolicy(self, spec)

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        self._save(MlpPolicy(self, spec).network, spec.robots[robot].embodiment, out)

    @classmethod
    def from_pretrained(cls, folder: Path, embodiment: Embodiment | None) -> PolicySpec | None:
        if not (folder / CONFIG).is_file():
            return None
        config = json.loads((folder / CONFIG).read_bytes())
        return PolicySpec(
            type=config["settings"]["type"],
            settings=config["settings"],
            base=BaseModelRef.find(str(folder), cls.PRETRAINED_FILES),
            robots=(
                Robot(name=config["embodiment"]["robot"], embodiment=config["embodiment"], convention={}),
            ),
        )

    def network(self, embodiment: Embodiment) -> nn.Sequential:
        """Build the network, from [batch, state_dim] to [batch, chunk * action_dim], with random weights."""
        state_dim = sum(part.size for part in embodiment.state)
        action_dim = sum(part.size for part in embodiment.action)
        return nn.Sequential(
            nn.Linear(state_dim, self.hidden),
            nn.Sequential(nn.GELU(), nn.Linear(self.hidden, self.hidden), nn.GELU()),
            nn.Linear(self.hidden, self.chunk * action_dim),
        )

    def _save(self, network: nn.Module, embodiment: Embodiment, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        config = {"settings": self.model_dump(mode="json"), "embodiment": embodiment.model_dump(mode="json")}
        (folder / CONFIG).write_text(json.dumps(config))
        save_file(network.state_dict(), folder / WEIGHTS)


class MlpPolicy:
    """This class implements the `Policy` protocol. It leaves out normalisation, which a real policy needs."""

    def __init__(self, settings: MlpSettings, spec: PolicySpec) -> None:
        self.settings = settings
        self.spec = spec
        self.window = settings.window
        self.device = torch.device("cpu")

    @cached_property
    def network(self) -> nn.Sequential:
        """The base model, under the tensors of any checkpoints that this policy started from."""
        network = self.settings.network(self.spec.robots[0].embodiment)
        for folder in [self.spec.base.folder(), *(overlay.folder() for overlay in self.spec.base.overlays)]:
            _load(network, folder)
        return network

    def units(self) -> list[Unit]:
        return [_unit_of(self.network)]

    def load_for_training(
        self, device: torch.device, data: Sequence[Windows], seed: int, compiled: bool, sequence: Any = None
    ) -> None:
        self.device = device  # sharding has already moved the weights there

    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        self.device = device
        self.network.to(device)
        if trained:
            _load(self.network, trained)

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        return [(1.0, dict(self.network.named_parameters()))]

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Sample:
        return torch.from_numpy(window.states[-1]), torch.from_numpy(window.actions)

    def encode(self, samples: Sequence[Sample]) -> list[Sample]:
        return [(state.to(self.device), actions.to(self.device)) for state, actions in samples]

    def loss(self, encoded: Sequence[Sample]) -> dict[str, Tensor]:
        states = torch.stack([state for state, _ in encoded])
        recorded = torch.stack([actions for _, actions in encoded])
        return {"loss": (self._predict(states) - recorded).square().mean(dim=(1, 2))}

    def flops(self, samples: Sequence[Sample]) -> float:
        return 6 * len(samples) * sum(parameter.numel() for parameter in self.network.parameters())

    @torch.no_grad()
    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        states = np.stack([situation.history[-1].state for situation in situations])
        chunks = self._predict(torch.from_numpy(states).to(self.device))
        return chunks[:, : self.settings.execute].cpu().numpy()

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        return actions[: self.settings.execute or self.settings.chunk]

    def _predict(self, states: Tensor) -> Tensor:
        """Map states, [batch, state_dim], to chunks of actions, [batch, chunk, action_dim]."""
        return self.network(states).unflatten(1, (self.settings.chunk, -1))


def _unit_of(network: nn.Sequential) -> Unit:
    """Shard the middle layer on its own, as a large model's blocks are, and compute in fp32."""
    return Unit(network, blocks=[network[1]], trains=True, in_full_precision=[network])


def _load(network: nn.Module, folder: Path) -> None:
    files = folder.glob("*.safetensors")
    network.load_state_dict({name: tensor for file in files for name, tensor in load_file(file).items()})
