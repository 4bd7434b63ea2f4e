"""This module holds a vision-language model while it trains as a planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from embodia.datasets.windows import Window, Windows
from embodia.platform import devices
from embodia.platform.tensors import local, local_rows
from embodia.policies import PolicySpec, Unit, planning
from embodia.policies.planning import Question, Reply
from embodia.policies.vlm import features, folders, lora
from embodia.policies.vlm.chats import Chats, Inputs, continued, uploaded
from embodia.policies.vlm.config import VlmConfig
from embodia.policies.vlm.parts import Parts
from embodia.policies.vlm.weights import Weights
from embodia.policies.vlm.workload import PICTURE_TOKENS, Costs

_GIB = 2**30


@dataclass(frozen=True)
class Sample:
    """A sample is a question as the model takes it, and the tokens of the right answer."""

    prompt: Inputs
    answer: list[int]
    robot: int
    picture_key: bytes
    features: dict[str, Any] | None = None  # once it is encoded, in place of the prompt's pixels

    @property
    def length(self) -> int:
        """The number of tokens in the question and the answer."""
        return self.prompt["input_ids"].shape[1] + len(self.answer)


class LearningVlm:
    """This class has the training methods of `Policy`, and those of `LearnsToPlan`, which describe them."""

    def __init__(self, settings: VlmConfig, spec: PolicySpec, dtype: torch.dtype) -> None:
        self.window = settings.window
        self.device = torch.device("cpu")
        self.model = folders.empty_model(folders.config_of(spec.base), dtype, real_buffers=True)
        self._base = spec.base
        self._dtype = dtype
        self._cameras = [settings.seen_by(robot.embodiment).cameras for robot in spec.robots]
        self._picture_tokens = [robot.convention[PICTURE_TOKENS] for robot in spec.robots]
        self._chats = Chats(spec.base, settings.picture_size)
        self._parts = Parts(self.model, settings, dtype)
        self._costs = Costs(self.model, self._parts, settings, dtype)
        self._cache = None
        if not settings.train_vision and features.can_be_given_to(self.model):
            self._cache = features.FeatureCache(self.model, settings.feature_cache_gib * _GIB)

    def units(self) -> list[Unit]:
        return [self._parts.unit]

    @torch.no_grad()
    def load_for_training(
        self,
        device: torch.device,
        data: Sequence[Windows],
        seed: int,
        compiled: bool,
        sequence: dist.ProcessGroup | None = None,
    ) -> None:
        self.device = device
        weights = Weights(self._base, self._dtype)
        buffers = dict(self.model.named_buffers())
        self._allocate()
        for name, buffer in self.model.named_buffers():
            buffer.copy_(weights.read(name) if name in weights else buffers[name])
        for name, parameter in self.model.named_parameters():
            rows = local_rows(parameter)
            if lora.is_factor(name):
                local(parameter).copy_(lora.initial_value(name, parameter.shape, seed)[rows])
            elif rows.start < rows.stop:
                local(parameter).copy_(weights.read(name, rows))

    def _allocate(self) -> None:
        """Give each tensor its memory on the device, and keep tied ones tied."""
        first_names: dict[nn.Parameter, str] = {}
        named = self.model.named_parameters(remove_duplicate=False)
        owners = {name: first_names.setdefault(parameter, name) for name, parameter in named}
        sharded = self._parts.unit.root
        sharded.to_empty(device=self.device)  # FSDP2 must see this call on its root
        for module in set(self.model.modules()).difference(sharded.modules()):
            module.to_empty(device=self.device, recurse=False)
        for name, owner in owners.items():
            if name != owner:
                module_name, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(module_name), attribute, self.model.get_parameter(owner))

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        return [(1.0, {name: one for name, one in self.model.named_parameters() if one.requires_grad})]

    def prepare_answer(self, robot: int, window: Window, question: Question, answer: str) -> Sample:
        pictures = [window.pictures(camera.name)[0] for camera in self._cameras[robot]]
        tokens = self._chats.answer(planning.answered(question, answer))
        prompt = self._chats.prompt(planning.prompt(replace(question, pictures=pictures)), len(tokens))
        return Sample(prompt, tokens, robot, features.key_of(pictures))

    def sample_tokens(self, robot: int, question: Question, answer: str) -> int:
        text = self._chats.processor.apply_chat_template(planning.answered(question, answer))
        return self._picture_tokens[robot] + len(self._chats.tokens(text))

    def answer_tokens(self, answer: str) -> int:
        return len(self._chats.answer(planning.answered(Question((), goal=""), answer)))

    def flops(self, samples: Sequence[Sample]) -> float:
        unseen = [one for one in samples if self._cache is None or one.picture_key not in self._cache]
        in_vision = sum(self._costs.vision_flops(self._picture_tokens[one.robot]) for one in unseen)
        return in_vision + sum(self._costs.language_flops(sample.length) for sample in samples)

    def encode(self, samples: Sequence[Sample]) -> list[Sample]:
        if self._cache is None:
            return list(samples)
        return [
            replace(
                sample,
                prompt=features.without_pixels(sample.prompt),
                features=self._cache.features(sample.picture_key, sample.prompt, self.device, self._dtype),
            )
            for sample in samples
        ]

    def loss(self, encoded: Sequence[Sample]) -> dict[str, Tensor]:
        """Return each sample's mean cross-entropy over the tokens of its answer."""
        batch = self._batch(encoded, [continued(one.prompt, one.answer[:-1]) for one in encoded], "right")
        # The token before each of the answer's predicts it.
        places = [
            (row, column)
            for row, sample in enumerate(encoded)
            for column in range(sample.length - len(sample.answer) - 1, sample.length - 1)
        ]
        rows, columns = devices.upload(torch.tensor(places), self.device).T
        targets = devices.upload(
            torch.tensor([token for one in encoded for token in one.answer]), self.device
        )

        def only_answers(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            """Spare the output layer all other tokens, whose logits would be the step's largest tensor."""
            return inputs[0][rows, columns][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(only_answers):
            logits = self._run(lambda: self.model(**batch, use_cache=False).logits)
        by_token = F.cross_entropy(logits[0].float(), targets, reduction="none")
        by_sample = by_token.split([len(sample.answer) for sample in encoded])
        return {"loss": torch.stack([losses.mean() for losses in by_sample])}

    def replies(self, encoded: Sequence[Sample], max_tokens: int) -> list[Reply]:
        batch = self._batch(encoded, [sample.prompt for sample in encoded], "left")
        in_step = dist.get_world_size() > 1
        replies: list[Reply] = []
        # FSDP2 would search whatever its root returns for tensors.
        self._run(lambda: replies.extend(self._chats.replies(self.model, batch, max_tokens, in_step=in_step)))
        return replies

    def _batch(
        self, encoded: Sequence[Sample], inputs: Sequence[Inputs], side: Literal["left", "right"]
    ) -> dict[str, Any]:
        batch: dict[str, Any] = uploaded(self._chats.batch(inputs, side), self.device, self._dtype)
        if self._cache is not None:
            batch[features.ARGUMENT] = self._cache.joined([sample.features or {} for sample in encoded])
        return batch

    def _run(self, call: Callable[[], Any]) -> Any:
        """Call a function that uses the model, with its weights gathered."""
        with torch.compiler.set_stance("force_eager"):  # not every model's blocks compile whole
            return self._parts.unit.root(call)
