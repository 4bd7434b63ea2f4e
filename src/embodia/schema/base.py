"""This module defines the base class of everything that users write as YAML, or that is stored as JSON."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from embodia.errors import suggestion


class Schema(BaseModel):
    """A schema is a frozen pydantic model that refuses unknown keys, and suggests the nearest known one."""

    # These are the optional keys of the class's first release. The list never grows: `stable_dump` leaves any
    # other key out while it holds its default, so that adding a key changes no stored hash. None keeps all.
    ALWAYS_STORED: ClassVar[tuple[str, ...] | None] = None

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    context = {"key": str(key), "hint": suggestion(str(key), cls.model_fields)}
                    raise PydanticCustomError("unknown_key", "there is no such key. {hint}", context)
        return values
