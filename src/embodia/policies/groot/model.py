"""This module holds GR00T N1.5's network: the Eagle backbone, and an action head that matches flows.

The head's two transformers are those of N1.7, which LeRobot maintains. The original has a set of projectors
for each of 32 embodiments. This network holds only its own robot's, as ordinary linear layers.
"""

from collections import OrderedDict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from lerobot.policies.groot.action_head.cross_attention_dit import AlternateVLDiT, SelfAttentionTransformer
from lerobot.policies.groot.groot_n1_7 import SinusoidalPositionalEncoding
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3Model, SiglipVisionConfig, SiglipVisionModel

from embodia.policies.groot.architecture import Architecture, Head

_HALF_LEVEL = 127.5  # pixels go from 0..255 to -1..1


class Backbone(nn.Module):
    """The backbone is Eagle: SigLIP's patches stand among the words that the first layers of Qwen3 read."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        eagle = architecture.eagle
        text = eagle.text_config
        self.picture_token = eagle.image_token_index
        self.vision = SiglipVisionModel(
            SiglipVisionConfig(**eagle.vision_config.model_dump(), attn_implementation="sdpa")
        )
        self.projector = nn.Linear(eagle.vision_config.hidden_size, text.hidden_size)
        self.language = Qwen3Model(
            Qwen3Config(
                **text.model_dump(exclude={"model_type", "rope_theta", "rope_scaling"}),
                num_hidden_layers=architecture.language_layers,
                rope_parameters={"rope_type": "default", "rope_theta": text.rope_theta},
                use_cache=False,
                attn_implementation="sdpa",
            )
        )

    @property
    def blocks(self) -> list[nn.Module]:
        """The transformer blocks, in the order in which they run."""
        return [*self.vision.encoder.layers, *self.language.layers]

    def compute_buffers(self, device: torch.device) -> None:
        """Compute the positions and rotary frequencies, which neither a file nor `to_empty` fills."""
        embeddings = self.vision.embeddings
        embeddings.position_ids = torch.arange(embeddings.num_positions, device=device)[None]
        self.language.rotary_emb = type(self.language.rotary_emb)(self.language.config).to(device)

    def forward(self, pictures: Tensor, tokens: Tensor) -> Tensor:
        """Map uint8 [pictures, 3, side, side] and [batch, length] to features, [batch, length, width].

        Prompts are padded at their end, which causal attention hides from their tokens without any mask.
        """
        pixels = ((pictures - _HALF_LEVEL) / _HALF_LEVEL).to(self.projector.weight.dtype)
        patches = self.projector(self.vision(pixels).last_hidden_state)
        words = self.language.embed_tokens(tokens)
        embedded = words.masked_scatter((tokens == self.picture_token)[..., None], patches)
        return self.language(inputs_embeds=embedded).last_hidden_state


class Context(NamedTuple):
    """A context is what the action head is told about a batch of situations."""

    features: Tensor  # the backbone's, [batch, length, width]
    is_real: Tensor  # [batch, length]; False marks padding
    states: Tensor  # [batch, 1, max_state_dim]


class _ActionEncoder(nn.Module):
    def __init__(self, action_dim: int, width: int) -> None:
        super().__init__()
        self.W1 = nn.Linear(action_dim, width)
        self.W2 = nn.Linear(2 * width, width)
        self.W3 = nn.Linear(width, width)
        self.time_encoding = SinusoidalPositionalEncoding(width)

    def forward(self, actions: Tensor, buckets: Tensor) -> Tensor:
        embedded = self.W1(actions.to(self.W1.weight.dtype))
        times = self.time_encoding(buckets[:, None]).to(embedded.dtype).expand_as(embedded)
        return self.W3(F.silu(self.W2(torch.cat([embedded, times], dim=-1))))


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        layer1=nn.Linear(inputs, hidden), relu=nn.ReLU(), layer2=nn.Linear(hidden, outputs)
    )
    return nn.Sequential(layers)


class ActionHead(nn.Module):
    """The action head predicts the velocity that takes noise, at time 0, to actions, at time 1.

    The original attends to a batch's padding too. Here each sample gets what it would get alone.
    """

    def __init__(self, sizes: Head) -> None:
        super().__init__()
        width = sizes.input_embedding_dim
        self.buckets = sizes.num_timestep_buckets
        self.vlln = nn.LayerNorm(sizes.backbone_embedding_dim)
        self.vl_self_attention = SelfAttentionTransformer(**sizes.vl_self_attention_cfg.model_dump())
        self.state_encoder = _perceptron(sizes.max_state_dim, sizes.hidden_size, width)
        self.action_encoder = _ActionEncoder(sizes.action_dim, width)
        self.position_embedding = nn.Embedding(sizes.max_seq_len, width)
        learnt_tokens = sizes.num_target_vision_tokens
        self.future_tokens = nn.Embedding(learnt_tokens, width) if learnt_tokens else None
        # With all tokens counted as text, this is N1.5's transformer, except that it takes a mask.
        self.model = AlternateVLDiT(**sizes.diffusion_model_cfg.model_dump(), attend_text_every_n_blocks=1)
        self.action_decoder = _perceptron(sizes.hidden_size, sizes.hidden_size, sizes.action_dim)

    @property
    def blocks(self) -> list[nn.Module]:
        """The transformer blocks, in the order in which they run."""
        return [*self.vl_self_attention.transformer_blocks, *self.model.transformer_blocks]

    @property
    def projectors(self) -> list[nn.Module]:
        """The modules that the original has once for each embodiment."""
        return [self.state_encoder, self.action_encoder, self.action_decoder]

    def squared_errors(self, context: Context, actions: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        """Return the velocity's squared errors, [batch, chunk, action_dim], at `times`, [batch]."""
        share = times[:, None, None]
        noisy = (1 - share) * noise + share * actions
        velocity = self._velocity(self._refined(context), noisy, (times * self.buckets).long())
        return (velocity - (actions - noise)).square()

    def sample(self, context: Context, noise: Tensor, steps: int) -> Tensor:
        """Turn noise, [batch, chunk, action_dim], into actions with Euler's method."""
        context = self._refined(context)
        actions = noise
        for step in range(steps):
            buckets = torch.full((len(noise),), int(step / steps * self.buckets), device=noise.device)
            actions = actions + self._velocity(context, actions, buckets) / steps
        return actions

    def _refined(self, context: Context) -> Context:
        """Let the backbone's features attend to each other in both directions."""
        features = self.vlln(context.features)
        for block in self.vl_self_attention.transformer_blocks:
            features = block(features, attention_mask=context.is_real)
        return context._replace(features=features)

    def _velocity(self, context: Context, noisy: Tensor, buckets: Tensor) -> Tensor:
        batch, chunk, _ = noisy.shape
        tokens = [self.state_encoder(context.states.to(context.features.dtype))]
        if self.future_tokens is not None:
            tokens.append(self.future_tokens.weight.expand(batch, -1, -1))
        tokens.append(self.action_encoder(noisy, buckets) + self.position_embedding.weight[:chunk])
        outputs = self.model(
            torch.cat(tokens, dim=1),
            context.features,
            buckets,
            image_mask=torch.zeros_like(context.is_real),
            backbone_attention_mask=context.is_real,
        )
        return self.action_decoder(outputs[:, -chunk:]).float()


class Network(nn.Module):
    """The network holds both halves. It is built on the meta device, without values."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        with torch.device("meta"):
            self.backbone = Backbone(architecture)
            self.action_head = ActionHead(architecture.head)
