"""Has LeRobot configure, build, load and save its policies. What it refuses becomes one message."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import draccus
import torch
from draccus.utils import DecodingError
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor import ImageCropResizeProcessorStep
from torch import nn
from torch.overrides import TorchFunctionMode

from embodia.errors import InputError, suggestion, unknown_name
from embodia.platform import devices, plugins
from embodia.platform.tensors import TensorFiles
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lerobot import folders

_EXTRAS = {"smolvla": "num2words", "groot": "tree"}  # each of our extras, and a module that it brings
_ALWAYS = {"device": "cpu", "trust_remote_code": False, "pretrained_path": None, "pretrained_revision": None}
# Where all weights come from a folder, no backbone need be downloaded first.
_NO_DOWNLOADS = {"pretrained_backbone_weights": None, "load_vlm_weights": False}
_DRAWS = ("normal_", "uniform_", "kaiming_uniform_")  # by name: transformers swaps the functions for its own


class Processors(NamedTuple):
    before: Any
    after: Any

    @property
    def statistics(self) -> dict[str, Any]:
        return next((step.stats for step in self.before.steps if getattr(step, "stats", None)), {})

    def save(self, folder: Path) -> None:
        self.before.save_pretrained(folder, config_filename=folders.PREPROCESSOR)
        self.after.save_pretrained(folder, config_filename=folders.POSTPROCESSOR)


def configure(name: str, values: Mapping[str, Any], origin: str = "policy.config") -> Any:
    known = PreTrainedConfig.get_known_choices()
    if name not in known:
        raise unknown_name("LeRobot policy", name, known)
    if name in _EXTRAS:
        plugins.require_extra(name, _EXTRAS[name], f"LeRobot's {name}")
    keys = [field.name for field in fields(known[name])]
    if unknown := [key for key in values if key not in keys]:
        raise InputError(
            f"{origin}: LeRobot's {name} has no key '{unknown[0]}'. {suggestion(unknown[0], keys)}"
        )
    with blamed(f"{origin} does not suit LeRobot's {name}", "Mend that key."):
        try:
            return draccus.decode(known[name], {**values, **_ALWAYS})
        except DecodingError as error:
            raise ValueError(f"{'.'.join(error.key_path)}: {error.__cause__ or error.message}") from error
        except draccus.ParsingError as error:
            raise error.__cause__ or error from None


def values_of(config: Any) -> dict[str, Any]:
    """What `configure` makes the same configuration from, without its backbone's download."""
    values = {key: value for key, value in draccus.encode(config).items() if key not in ("type", *_ALWAYS)}
    return values | {key: value for key, value in _NO_DOWNLOADS.items() if key in values}


def create(config: Any) -> Any:
    fix = "Mend policy.config. What it names on the hub needs the network, and perhaps `hf auth login`."
    with blamed(f"LeRobot could not build its {config.type}", fix), _only_data():
        return get_policy_class(config.type)(config)


def load(config: Any, base: BaseModelRef) -> Any:
    """On the CPU, with the base's overlays."""
    problem = f"LeRobot could not load {base.location} as its {config.type}"
    fix = "Check that the files are whole, and that the configuration and the robot's sizes are its own."
    folders.check_weights(folder := base.folder(), base.location)
    with blamed(problem, fix) as printed, _only_data(), Undrawn(poison=True):
        model = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
        # Some loaders print their failure, and go on with random weights.
        if missing := [name for name, tensor in model.named_parameters() if tensor.isnan().any()]:
            said = [line for line in printed.getvalue().splitlines() if "Could not" in line]
            raise ValueError(said[0] if said else f"{missing[0]} is missing or has NaNs")
    for overlay in base.overlays:
        lay_over(model, overlay.folder())
    return model


@torch.no_grad()
def lay_over(model: nn.Module, trained: Path) -> None:
    files = TensorFiles(trained.glob("*.safetensors"))
    for name in files.names:
        model.get_parameter(name).copy_(files.read(name))


def create_processors(
    config: Any, statistics: Mapping[str, Mapping[str, Any]], view_size: Sequence[int] | None
) -> Processors:
    tensors = {
        key: {name: torch.as_tensor(v).float() for name, v in its.items()} for key, its in statistics.items()
    }
    fix = "Its tokenizer may need the network, and `hf auth login`."
    with blamed(f"LeRobot could not make the processors of its {config.type}", fix), _only_data():
        before, after = make_pre_post_processors(config, dataset_stats=tensors)
    if view_size:  # so that LeRobot too can give it pictures as they were recorded
        before.steps = [ImageCropResizeProcessorStep(resize_size=tuple(view_size)), *before.steps]
    return Processors(before, after)


def load_processors(config: Any, folder: Path, device: torch.device) -> Processors:
    """They take observations on `device`, and give actions on the CPU."""

    def moved(file: str, where: str) -> dict[str, Any]:
        steps = folders.read_steps(folder / file)
        return {name: {"device": where} for name, its in steps.items() if its.get("device")}

    before, after = moved(folders.PREPROCESSOR, device.type), moved(folders.POSTPROCESSOR, "cpu")
    with blamed(f"LeRobot could not load the processors in {folder}", "Copy them again."), _only_data():
        return Processors(
            *make_pre_post_processors(
                config, str(folder), preprocessor_overrides=before, postprocessor_overrides=after
            )
        )


def save(model: Any, processors: Processors, folder: Path) -> None:
    from huggingface_hub import save_torch_state_dict

    folder.mkdir(parents=True, exist_ok=True)
    # Not the model's own method, which writes only on the first rank of whatever group there is.
    save_torch_state_dict(model.state_dict(), folder, max_shard_size="1TB")
    model.config.save_pretrained(folder)
    processors.save(folder)


def export(name: str, values: Mapping[str, Any], base: BaseModelRef, out: Path) -> None:
    model = load(configure(name, values), base)
    model.config.device, model.config.pretrained_path = devices.kind().type, None
    save(model, load_processors(model.config, base.folder(), devices.kind()), out)


@contextmanager
def blamed(problem: str, fix: str) -> Iterator[io.StringIO]:
    """LeRobot's errors share no base. It also prints, which must stay out of our JSON."""
    try:
        with redirect_stdout(io.StringIO()) as printed:
            yield printed
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{problem}: {cause[:400].rstrip('.')}. {fix}") from error


@contextmanager
def _only_data() -> Iterator[None]:
    """A configuration can name other models, whose pickles transformers reads and whose code it offers."""
    unpickle = torch.load

    def only_from_torchvision(file: Any, *arguments: Any, **options: Any) -> Any:
        if not Path(str(file)).resolve().is_relative_to(Path(torch.hub.get_dir()).resolve()):
            raise InputError(f"{file} is a pickle, which could run code. Convert it to safetensors.")
        return unpickle(file, *arguments, **options)

    no_kernel = InputError(
        "A model's configuration names a kernel on the hub, which is code. Remove that key."
    )
    with (
        mock.patch("torch.load", only_from_torchvision),
        mock.patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0),  # refuse, and do not ask
        mock.patch("transformers.integrations.hub_kernels.get_kernel", side_effect=no_kernel),
    ):
        yield


class Undrawn(TorchFunctionMode):
    """Skips drawing initial weights, which takes minutes for billions. Untouched, they take no memory."""

    def __init__(self, poison: bool = False) -> None:
        super().__init__()
        self._poison = poison

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if isinstance(tensor, nn.Parameter) and getattr(func, "__name__", None) in _DRAWS:
            if self._poison:
                tensor.data.fill_(torch.nan)
            return tensor
        return func(*args, **kwargs)
