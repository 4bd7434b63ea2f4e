"""This module has LeRobot configure, build, load and save its policies, and reports what it refuses."""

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
# These replace whatever a recipe or a folder gives.
_FORCED_VALUES = {
    "device": "cpu",
    "trust_remote_code": False,
    "pretrained_path": None,
    "pretrained_revision": None,
}
# Where all weights come from a folder, no backbone need be downloaded first.
_NO_DOWNLOADS = {"pretrained_backbone_weights": None, "load_vlm_weights": False}
# These are known by name, because transformers swaps the functions for its own.
_INITIALISERS = ("normal_", "uniform_", "kaiming_uniform_")
_LONGEST_CAUSE = 400  # characters of LeRobot's error that a message quotes


class Processors(NamedTuple):
    """LeRobot's processors prepare a batch `before` the model, and restore its actions' units `after` it."""

    before: Any
    after: Any

    @property
    def statistics(self) -> dict[str, Any]:
        """The statistics that the preprocessor normalises with, which are empty if it has none."""
        return next((step.stats for step in self.before.steps if getattr(step, "stats", None)), {})

    def save(self, folder: Path) -> None:
        """Write both processors into a policy's folder."""
        self.before.save_pretrained(folder, config_filename=folders.PREPROCESSOR)
        self.after.save_pretrained(folder, config_filename=folders.POSTPROCESSOR)


def configure(name: str, values: Mapping[str, Any], origin: str = "policy.config") -> Any:
    """Build LeRobot's configuration of the policy `name`. `origin` names the values' source in messages."""
    known = PreTrainedConfig.get_known_choices()
    if name not in known:
        raise unknown_name("LeRobot policy", name, known)
    if name in _EXTRAS:
        plugins.require_extra(name, _EXTRAS[name], f"LeRobot's {name}")
    keys = [field.name for field in fields(known[name])]
    unknown = [key for key in values if key not in keys]
    if unknown:
        raise InputError(
            f"{origin}: LeRobot's {name} has no key '{unknown[0]}'. {suggestion(unknown[0], keys)}"
        )
    with as_input_error(f"{origin} does not suit LeRobot's {name}", "Mend that key."):
        try:
            return draccus.decode(known[name], {**values, **_FORCED_VALUES})
        except DecodingError as error:
            raise ValueError(f"{'.'.join(error.key_path)}: {error.__cause__ or error.message}") from error
        except draccus.ParsingError as error:
            raise error.__cause__ or error from None


def values_of(config: Any) -> dict[str, Any]:
    """Return the values from which `configure` builds this configuration again, but downloads no backbone."""
    values = {
        key: value for key, value in draccus.encode(config).items() if key not in ("type", *_FORCED_VALUES)
    }
    return values | {key: value for key, value in _NO_DOWNLOADS.items() if key in values}


def create(config: Any) -> Any:
    """Build a new model from a configuration."""
    fix = "Mend policy.config. What it names on the hub needs the network, and perhaps `hf auth login`."
    with as_input_error(f"LeRobot could not build its {config.type}", fix), _refusing_code():
        return get_policy_class(config.type)(config)


def load(config: Any, base: BaseModelRef) -> Any:
    """Load a model on the CPU, with the tensors of any fine-tunes over those of its base."""
    problem = f"LeRobot could not load {base.location} as its {config.type}"
    fix = "Check that the files are whole, and that the configuration and the robot's sizes are its own."
    folder = base.folder()
    folders.check_weights(folder, base.location)
    with as_input_error(problem, fix) as printed, _refusing_code(), SkipInitialisation(fill_with_nan=True):
        model = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
        # Some loaders print their failure, and go on with random weights.
        missing = [name for name, tensor in model.named_parameters() if tensor.isnan().any()]
        if missing:
            failures = [line for line in printed.getvalue().splitlines() if "Could not" in line]
            raise ValueError(failures[0] if failures else f"{missing[0]} is missing or has NaNs")
    for overlay in base.overlays:
        load_trained_tensors(model, overlay.folder())
    return model


@torch.no_grad()
def load_trained_tensors(model: nn.Module, trained: Path) -> None:
    """Overwrite the model's parameters with those in the safetensors files of the folder `trained`."""
    files = TensorFiles(trained.glob("*.safetensors"))
    for name in files.names:
        model.get_parameter(name).copy_(files.read(name))


def create_processors(
    config: Any, statistics: Mapping[str, Mapping[str, Any]], view_size: Sequence[int] | None
) -> Processors:
    """Build new processors that normalise with `statistics`, and resize pictures to `view_size` if given."""
    tensors = {}
    for key, by_name in statistics.items():
        tensors[key] = {name: torch.as_tensor(values).float() for name, values in by_name.items()}
    fix = "Its tokenizer may need the network, and `hf auth login`."
    with as_input_error(f"LeRobot could not make the processors of its {config.type}", fix), _refusing_code():
        before, after = make_pre_post_processors(config, dataset_stats=tensors)
    if view_size:  # so that LeRobot too can give it pictures as they were recorded
        before.steps = [ImageCropResizeProcessorStep(resize_size=tuple(view_size)), *before.steps]
    return Processors(before, after)


def load_processors(config: Any, folder: Path, device: torch.device) -> Processors:
    """Load a folder's processors, so that they put observations on `device`, and actions on the CPU."""

    def device_overrides(file: str, device_type: str) -> dict[str, Any]:
        steps = folders.read_steps(folder / file)
        return {name: {"device": device_type} for name, step in steps.items() if step.get("device")}

    before = device_overrides(folders.PREPROCESSOR, device.type)
    after = device_overrides(folders.POSTPROCESSOR, "cpu")
    with (
        as_input_error(f"LeRobot could not load the processors in {folder}", "Copy them again."),
        _refusing_code(),
    ):
        return Processors(
            *make_pre_post_processors(
                config, str(folder), preprocessor_overrides=before, postprocessor_overrides=after
            )
        )


def save(model: Any, processors: Processors, folder: Path) -> None:
    """Write a folder that LeRobot loads."""
    from huggingface_hub import save_torch_state_dict

    folder.mkdir(parents=True, exist_ok=True)
    # The model's own method would write only on the first rank of whatever process group there is.
    save_torch_state_dict(model.state_dict(), folder, max_shard_size="1TB")
    model.config.save_pretrained(folder)
    processors.save(folder)


def export(name: str, values: Mapping[str, Any], base: BaseModelRef, out: Path) -> None:
    """Merge a policy's trained tensors into its base, and write it for this machine's kind of device."""
    model = load(configure(name, values), base)
    model.config.device = devices.kind().type
    model.config.pretrained_path = None
    save(model, load_processors(model.config, base.folder(), devices.kind()), out)


@contextmanager
def as_input_error(problem: str, fix: str) -> Iterator[io.StringIO]:
    """Turn whatever LeRobot raises into an `InputError`, and yield a buffer of what it prints.

    Its errors share no base class, and what it prints must stay out of our JSON.
    """
    try:
        with redirect_stdout(io.StringIO()) as printed:
            yield printed
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{problem}: {cause[:_LONGEST_CAUSE].rstrip('.')}. {fix}") from error


@contextmanager
def _refusing_code() -> Iterator[None]:
    """Keep a model's files from running code.

    A configuration can name other models, whose pickles transformers would read and whose code it would offer
    to run. Only the pickles of torchvision's own backbones are allowed.
    """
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


class SkipInitialisation(TorchFunctionMode):
    """This mode skips drawing initial weights, which takes minutes for billions of them.

    Untouched weights take no memory. With `fill_with_nan`, those that are never loaded can be found later.
    """

    def __init__(self, fill_with_nan: bool = False) -> None:
        super().__init__()
        self._fill_with_nan = fill_with_nan

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if isinstance(tensor, nn.Parameter) and getattr(func, "__name__", None) in _INITIALISERS:
            if self._fill_with_nan:
                tensor.data.fill_(torch.nan)
            return tensor
        return func(*args, **kwargs)
