"""The base of everything that users write as YAML or that is stored as JSON."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from embodia.errors import suggestion


class Schema(BaseModel):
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
