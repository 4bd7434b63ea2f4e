"""Tiny vision-language models, data with subtasks, and plain transformers as the judge of both."""

import json
from dataclasses import replace

import numpy as np

from tests import robots

GOAL = "tidy the table"
SUBTASKS = {"lift the red cube": (220, 30, 30), "push the blue ball": (30, 30, 220)}  # and how each looks
FRAMES = 12
KINDS = ("idefics3", "qwen3_vl_moe", "cosmos3_omni", "cosmos3_edge", "gemma3")

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}PICTURE{% else %}{{ part['text'] }}{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _SIZES | {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 1024}
_TEXT |= {"initializer_range": 0.1, "pad_token_id": 0}


def _tokenizer(named, *more):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    from embodia.policies import planning

    asked = planning.prompt(planning.Question((), GOAL, list(SUBTASKS)))[0]["content"][0]["text"]
    special = ["<pad>", "<|im_start|>", "<|im_end|>", *named.values(), *more]
    trained = ByteLevelBPETokenizer()
    texts = [asked, "user", "assistant", "done", *SUBTASKS]
    trained.train_from_iterator(texts, 400, min_frequency=1, show_progress=False, special_tokens=special)
    return PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        pad_token="<pad>",
        eos_token="<|im_end|>",
        extra_special_tokens=named,
    )


def _idefics3(library):
    tokenizer = _tokenizer({}, "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    pictures = library.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = library.Idefics3Processor(pictures, tokenizer, 4, _TEMPLATE.replace("PICTURE", "<image>"))
    return processor, library.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=_SIZES | {"image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )


def _gemma3(library):
    """Its output layer is tied to its embeddings, and its picture size is fixed."""
    tokenizer = _tokenizer({"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"})
    pictures = library.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = library.Gemma3Processor(pictures, tokenizer, _TEMPLATE.replace("PICTURE", "<boi>"), 4)
    return processor, library.Gemma3Config(
        text_config=_TEXT | {"vocab_size": len(tokenizer)},
        vision_config=_SIZES | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )


def _like_qwen(library, kind):
    tokenizer = _tokenizer(_QWEN_TOKENS)
    template = _TEMPLATE.replace("PICTURE", "<|vision_start|><|image_pad|><|vision_end|>")
    sizes = {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 4096}}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = _TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope}
    keys = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    if kind == "cosmos3_edge":
        pictures = library.Cosmos3EdgeImageProcessor(**sizes)
        processor = library.Cosmos3EdgeProcessor(
            pictures, tokenizer, library.Cosmos3EdgeVideoProcessor(), template
        )
        keys |= {"vision_config": _SIZES | {"patch_size": 8, "num_patches": 16}, "projector_hidden_size": 24}
    else:
        pictures = library.Qwen2VLImageProcessor(**sizes)
        processor = library.Qwen3VLProcessor(pictures, tokenizer, library.Qwen3VLVideoProcessor(), template)
        vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 8}
        vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        keys["vision_config"] = vision
    if kind == "qwen3_vl_moe":  # no two axes of an expert's tensors are equal, so swapped ones cannot hide
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    return processor, library.AutoConfig.for_model(kind, text_config=text, **keys)


def write_model(folder, kind="idefics3"):
    """A random model and its processor, in the layout in which its makers publish it."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    special = {"idefics3": _idefics3, "gemma3": _gemma3}
    processor, config = special[kind](transformers) if kind in special else _like_qwen(transformers, kind)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # norms of 1 and zeros would hide mistakes
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config = transformers.GenerationConfig(eos_token_id=2, pad_token_id=0)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)

    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if kind == "qwen3_vl_moe":
        swapped = {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
        save_file(tensors | swapped, file, {"format": "pt"})
    elif kind.startswith("cosmos3"):  # the reasoner lies beside the generator, in a folder of diffusers
        tensors["layers.0.mlp_moe_gen.up_proj.weight"] = torch.ones(2, 2)
        name = "transformer/diffusion_pytorch_model.safetensors"
        (folder / "transformer").mkdir()
        save_file(tensors, folder / name, {"format": "pt"})
        file.unlink()
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def change_in(episode):
    """The frame at which an episode's second subtask starts."""
    return 3 + episode % 4


def order_in(episode):
    return list(SUBTASKS)[:: 1 if episode % 2 else -1]


def write_data(root, episodes=8, unlabelled=()):
    """Only the pictures tell which of the two subtasks comes first, and when it ends."""
    from embodia.datasets import subtasks

    rng = np.random.default_rng(0)

    def episode(number):
        first, second = order_in(number)
        texts = [first if frame < change_in(number) else second for frame in range(FRAMES)]
        pictures = np.array([np.full((32, 48, 3), SUBTASKS[text], np.uint8) for text in texts])
        pictures += rng.integers(0, 20, pictures.shape, np.uint8)
        return replace(
            robots.episode(robots.LIBERO, FRAMES, (32, 48), GOAL, rng),
            cameras={"front": iter(pictures), "wrist": iter(pictures // 2)},
            subtasks=() if number in unlabelled else subtasks.from_rows(texts, "expert"),
        )

    return robots.write(root, robots.LIBERO, map(episode, range(episodes)))


def keys(model, **changes):
    """Overrides of the recipe `planner`. In `changes`, __ stands for a dot."""
    small = {"model": str(model), "batch": 5, "steps": 1, "policy__picture_size": 32, "held_out_windows": 3}
    small |= {"data__held_out": 0, "optimizer__warmup_steps": 0, "optimizer__decay_steps": 100}
    return {key.replace("__", "."): value for key, value in (small | changes).items()}


def job(run, model, data, **changes):
    from embodia.datasets.dataset import Dataset
    from embodia.platform.config import settings
    from embodia.stages.train.stage import plan_job
    from embodia.training.recipe import Recipe

    run.mkdir(parents=True, exist_ok=True)
    return plan_job(settings.load("recipe", "planner", Recipe, keys(model, **changes)), [Dataset(data)], run)


def first_chats(job):
    """The questions of a job's first step, each with its answer."""
    from types import SimpleNamespace

    from embodia.policies import planning
    from embodia.training.layout import Cluster, Layout
    from embodia.training.planning.source import QuestionMix

    def as_chat(robot, window, question, answer):
        pictures = [window.pictures(camera)[0] for camera in ("front", "wrist")]
        return planning.answered(replace(question, pictures=pictures), answer)

    recorder = SimpleNamespace(window=job.recipe.policy.window, prepare_answer=as_chat)
    layout = Layout(Cluster(1, 1, 1e9), job.recipe.batch, accumulation=1, shard=1, frozen_shard=1)
    return next(QuestionMix(job, layout, recorder).batches(0))


def in_transformers(folder):
    import transformers

    model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True
    )
    assert not loading["missing_keys"]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.return_mm_token_type_ids |= model.config.model_type == "cosmos3_edge"
    return model, processor


def inputs_of(processor, chat, **options):
    return processor.apply_chat_template(
        chat, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def plain_loss(model, processor, chats):
    """The mean of transformers' own loss on each chat's last turn, without the line break after its end."""
    losses = []
    for chat in chats:
        inputs = inputs_of(processor, chat)
        labels = inputs["input_ids"].clone()
        labels[:, : inputs_of(processor, chat[:-1], add_generation_prompt=True)["input_ids"].shape[1]] = -100
        labels[:, -1] = -100
        losses.append(model(**inputs, labels=labels).loss)
    return sum(losses) / len(losses)


def assert_first_step_is_transformers(job, folder):
    """Compare the loss, the norm and the clipped gradients of a job with the model's picture size."""
    import pytest
    import torch

    from tests import support
    from tests.training.gradients import assert_same_gradients, first_gradients

    model, processor = in_transformers(folder)
    loss = plain_loss(model, processor, first_chats(job))
    loss.backward()
    ours = {name.removeprefix("exp_avg/"): gradient for name, gradient in first_gradients(job).items()}
    trained = {
        name: parameter
        for name, parameter in model.named_parameters()
        if job.recipe.policy.train_vision
        or any(part in name for part in ("language_", "text_model", "lm_head"))
    }
    norm = torch.nn.utils.clip_grad_norm_(trained.values(), job.recipe.optimizer.clip_norm)
    assert norm > job.recipe.optimizer.clip_norm
    assert support.metrics(job.run)[0] == pytest.approx(loss.item(), rel=1e-5)
    assert support.metrics(job.run, "gradient_norm")[0] == pytest.approx(norm.item(), rel=1e-5)
    assert ours.keys() == trained.keys()
    # Softmax ignores a bias of the keys, so that one's gradient is only rounding.
    expected = {name: one.grad for name, one in trained.items() if not name.endswith("k_proj.bias")}
    assert_same_gradients({name: ours[name] for name in expected}, expected, tolerance=1e-4)
