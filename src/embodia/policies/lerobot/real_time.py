"""This module hands real-time chunking to those of LeRobot's policies that implement it themselves."""

from dataclasses import replace
from typing import Any

from lerobot.policies.rtc.configuration_rtc import RTCConfig
from torch import Tensor

from embodia.errors import InputError
from embodia.policies.chunks import RealTimeChunking, chunking_method, trained_delay


def switch_on(model: Any, setting: RealTimeChunking) -> bool:
    """Configure the model as `lerobot-rollout` does, and tell whether it will follow a previous chunk."""
    config = model.config
    method = chunking_method(setting, _max_delay(model))
    if method == "none" or (setting == "auto" and not model.supports_rtc()):
        return False
    if not model.supports_rtc():
        raise InputError(
            f"LeRobot's {config.type} has no real-time chunking. Set policy.real_time_chunking=none."
        )
    if method == "trained" and not _max_delay(model):
        raise InputError(
            "policy.real_time_chunking=trained needs a policy that was trained with "
            "policy.config.rtc_training_max_delay. Choose guided."
        )
    if hasattr(model, "init_rtc_processor"):  # GR00T needs no configuration
        config.rtc_config = replace(config.rtc_config or RTCConfig(), enabled=True, mode=method)
        model.init_rtc_processor()
    return True


def arguments(model: Any, previous: Tensor, delay: int) -> dict[str, Any]:
    """Return what `predict_action_chunk` takes for the normalised `previous` actions, [1, steps, width]."""
    overlap = previous.shape[1]
    delay = min(delay, overlap)
    if hasattr(model, "init_rtc_processor") and model.config.rtc_config.mode == "trained":
        delay = trained_delay(delay, _max_delay(model))
    return {"prev_chunk_left_over": previous, "inference_delay": delay, "execution_horizon": overlap}


def _max_delay(model: Any) -> int:
    return getattr(model.config, "rtc_training_max_delay", 0)
