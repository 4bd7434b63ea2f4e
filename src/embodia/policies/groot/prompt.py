"""This module writes the backbone's prompt: a chat whose user shows the pictures, and then gives the task."""

from pathlib import Path

from tokenizers.models import BPE
from transformers import Qwen2Tokenizer

from embodia.errors import InputError
from embodia.policies.groot.convention import Convention
from embodia.policies.toolkit import read_json

_MARKERS = ("<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>")


class Prompt:
    """A prompt has the same tokens before and after each task. Any thread may use it."""

    def __init__(self, folder: Path, convention: Convention) -> None:
        """Read the tokenizer in `folder`, which has Eagle's files."""
        try:
            vocabulary, merges = BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        except Exception as error:  # tokenizers raises no narrower class
            raise InputError(f"The tokenizer in {folder} is damaged ({error}). Copy it again.") from error
        self._tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=merges).backend_tokenizer
        self._tokenizer.encode_special_tokens = True  # a marker's name in a task stays text
        self._quotes_task = convention.layout == "lerobot"

        eagle = convention.architecture.eagle
        added = read_json(folder / "added_tokens.json")
        if not added.keys() >= set(_MARKERS) or added["<IMG_CONTEXT>"] != eagle.image_token_index:
            raise InputError(f"{folder / 'added_tokens.json'} does not have Eagle's tokens. Copy it again.")
        start, end, picture_start, picture_end, patch = (added[marker] for marker in _MARKERS)
        newline = self._encode("\n")
        self._before = [start, *self._encode("system\nYou are a helpful assistant."), end, *newline, start]
        for number in range(1, len(convention.inputs.views) + 1):
            self._before += self._encode(("user\n" if number == 1 else "") + f"<image {number}>")
            self._before += [picture_start, *[patch] * eagle.tokens_per_picture, picture_end]
        self._after = [end, *newline, start, *self._encode("assistant\n")]

    def tokens(self, task: str) -> list[int]:
        """Return the whole prompt, with one token in the place of each picture's patch."""
        return self._before + self.task_tokens(task) + self._after

    def task_tokens(self, task: str) -> list[int]:
        """Return the task's part of the prompt. LeRobot trained on a Python list that holds the task."""
        return self._encode(str([task or "Perform the task."]) if self._quotes_task else task)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
