"""What a PEFT folder's adapter_config.json says of each matrix's rank and scale."""

import math
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

from common.errors import LoadError
from common.storage.model_files import bad_key, read_json

MERGE_INSTEAD = "Merge the adapter into its model, with PEFT's merge_and_unload, and serve that"

# Keys that make an adapter compute something other than plain LoRA.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
)
# These starts move part of the model's own weights into the adapter.
_SUBTRACTED = ("pissa", "olora", "corda", "astra", "lora_ga")


class PeftConfig(BaseModel):
    """The keys of adapter_config.json that set each module's rank and scale."""

    model_config = ConfigDict(allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads the file. Raises LoadError unless it describes a plain LoRA."""
        if not path.exists():
            raise LoadError(f"{path} is gone. Put the adapter back, or unload it.")
        raw = {key: value for key, value in read_json(path).items() if value is not None}
        if (kind := raw.get("peft_type")) != "LORA":
            raise LoadError(f"Its peft_type is {kind or 'missing'}, and Tortie applies only LORA.")
        if variant := next((key for key in _VARIANTS if raw.get(key)), None):
            raise LoadError(f"It sets {variant}, which Tortie lacks. {MERGE_INSTEAD}.")
        if (start := str(raw.get("init_lora_weights"))).lower().startswith(_SUBTRACTED):
            raise LoadError(
                f"It was trained on a model that {start} had altered. Save it again with PEFT's "
                "path_initial_model_for_weight_conversion, which makes it a plain LoRA."
            )
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise bad_key(path, error) from None

    def rank(self, module: str) -> int:
        ranks = (rank for key, rank in self.rank_pattern.items() if self._names(key, module))
        return next(ranks, self.r)

    def scale(self, module: str) -> float:
        """The factor on a module's update: alpha / rank, or alpha / sqrt(rank) for rsLoRA."""
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if self._names(key, module))
        rank = self.rank(module)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def _names(self, pattern: str, module: str) -> bool:
        return self._matchers[pattern].isinstance_python(module)

    @cached_property
    def _matchers(self) -> dict[str, SchemaValidator]:
        return {key: _matcher(key) for key in (*self.rank_pattern, *self.alpha_pattern)}


def _matcher(pattern: str) -> SchemaValidator:
    """Compiles a pattern for the end of a module's name. Pydantic matches in linear time, whereas
    `re` would let one adapter's pattern hold up every stream for good."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=rf"(^|\.)({pattern})$"))
    except SchemaError:
        raise LoadError(
            f"Its pattern {pattern!r} is no regular expression, or one that looks around or back."
        ) from None
