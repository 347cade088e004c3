"""Decides one model's settings, from its folder's tabby_config.yml, the config and a request."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

from common.config.inactive import warn_of_inactive_values
from common.config.load import load_model_settings
from common.config.schema import Auto, Config, LoadSettings, MemoryConfig, Section, chosen
from common.errors import ConfigError
from common.protocol.loading import (
    MOST_DRAFT_TOKENS,
    CacheMode,
    DraftOptions,
    LoadOptions,
    Speculation,
    TierOptions,
)
from common.storage.model_folders import ModelDirs, find_model, listed_name
from common.templating.chat_settings import ChatSettings, tool_format_called

# TabbyAPI lacks these, so no copied use_as_default names them.
_ALWAYS_INHERITED = (
    "kernel",
    "rolling_context",
    "generate_window",
    "context_shift",
    "deterministic",
    "fp16_sums",
    "offload",
)


class ModelSetup(NamedTuple):
    """All that it takes to load a model, or to load it again."""

    options: LoadOptions
    prompt_template: str | None

    @property
    def chat(self) -> ChatSettings:
        return self.options.chat

    def with_context(self, tokens: int) -> Self:
        """A copy with a context of so many tokens, unless it sets a longer one."""
        context, cache = max(tokens, self.options.max_seq_len or 0), self.options.cache_size
        cache = max(cache, context) if isinstance(cache, int) else cache
        return self._replace(options=replace(self.options, max_seq_len=context, cache_size=cache))


def setup_at_start(config: Config, name: str) -> ModelSetup:
    """Returns the setup of the model that is loaded at startup, to which every setting of the
    config applies. Raises LoadError and ConfigError."""
    return _named(setup_of_folder(config, find_model(config.model.model_dirs, name)), name)


def setups_to_preload(config: Config, first: str | None) -> list[ModelSetup]:
    """Returns the setups of the models that follow `first` at startup. Raises LoadError and
    ConfigError."""
    listed = dict.fromkeys(map(listed_name, config.model.preload_models))
    names = [name for name in listed if not first or name != listed_name(first)]
    if (count := len(names) + bool(first)) > config.model.max_loaded_models:
        raise ConfigError(
            f"With model.preload_models, {count} models are to be loaded at the start. Raise "
            f"model.max_loaded_models from {config.model.max_loaded_models} to {count}."
        )
    return [setup_on_request(config, name) for name in names]


def setup_on_request(config: Config, name: str, *requested: Section) -> ModelSetup:
    """Returns the setup of a model that a request loads. The config's settings were chosen for
    another model, so it inherits only those in use_as_default and `_ALWAYS_INHERITED`."""
    folder = find_model(config.model.model_dirs, name)
    return _named(setup_of_folder(config, folder, *requested, on_request=True), name)


def setup_of_folder(
    config: Config, folder: Path, *requested: Section, on_request: bool = False
) -> ModelSetup:
    """As `setup_at_start` or `setup_on_request`, for a folder that need not be in model_dir."""
    defaults = {*config.model.use_as_default, *_ALWAYS_INHERITED}
    inherited = defaults if on_request else set(LoadSettings.model_fields)
    own = load_model_settings(folder / "tabby_config.yml")
    configured = chosen(config.model, config.draft_model)
    values = own | {key: configured[key] for key in configured if key in inherited}
    values |= chosen(*requested)
    # The config's own values were reported at the start.
    warn_of_inactive_values(
        {key: values[key] for key in values if values[key] != configured.get(key)}
    )
    settings = LoadSettings.model_validate(values)
    return ModelSetup(_options(folder, settings, config), settings.prompt_template)


def _named(setup: ModelSetup, name: str) -> ModelSetup:
    return setup._replace(options=replace(setup.options, listed_as=listed_name(name)))


def _chat(settings: LoadSettings) -> ChatSettings:
    usual = LoadSettings()
    usual_tags = usual.reasoning_start_token, usual.reasoning_end_token
    # An empty tag would be found everywhere.
    tags = (
        settings.reasoning_start_token.strip() or usual_tags[0],
        settings.reasoning_end_token.strip() or usual_tags[1],
    )
    return ChatSettings(
        reasoning=settings.reasoning,
        reasoning_tags=None if tags == usual_tags else tags,
        reasoning_header=settings.reasoning_suppress_header or "",
        force_thinking=settings.force_enable_thinking,
        tool_format=tool_format_called(settings.tool_format),
    )


def _options(folder: Path, settings: LoadSettings, config: Config) -> LoadOptions:
    return LoadOptions(
        folder=folder,
        max_seq_len=settings.max_seq_len,
        cache_size=settings.cache_size,
        window_cache_size=settings.window_cache_size,
        chunk_size=settings.chunk_size,
        max_batch_size=settings.max_batch_size,
        kernel=settings.kernel,
        deterministic=settings.deterministic,
        fp16_sums=settings.fp16_sums,
        unsafe_launch=config.developer.unsafe_launch,
        rolling_context=settings.rolling_context,
        generate_window=settings.generate_window,
        context_shift=settings.context_shift,
        vision=settings.vision,
        rope_scale=settings.rope_scale,
        rope_alpha=_alpha(settings.rope_alpha),
        gpu_split=tuple(settings.gpu_split),
        # Whoever asks for tensor parallelism wants every GPU used.
        gpu_split_auto=settings.gpu_split_auto or settings.tensor_parallel,
        offload=settings.offload == "auto",
        tensor_parallel=settings.tensor_parallel,
        autosplit_reserve=tuple(settings.autosplit_reserve),
        cache_mode=_cache_mode(settings.cache_mode),
        speculation=_speculation(settings, config.draft_model.draft_model_dir),
        quantize="int8" if settings.quantize == "eetq" else settings.quantize,
        adapter_slots=config.lora.max_loaded_loras,
        adapter_reserve=int(config.lora.lora_reserve * 2**20),
        chat=_chat(settings),
        shares_memory=config.model.max_loaded_models > 1,
        tiers=_tiers(config.memory),
        devices=tuple(config.developer.devices),
    )


def _tiers(memory: MemoryConfig) -> TierOptions:
    host, folder = memory.host_cache_size, memory.disk_cache_dir
    return TierOptions(
        host_bytes=None if host == "auto" else int(host * 2**30),
        disk_folder=folder.absolute() if folder and memory.disk_cache_size else None,
        disk_bytes=int(memory.disk_cache_size * 2**30) if folder else 0,
    )


def _speculation(settings: LoadSettings, draft_model_dir: ModelDirs) -> Speculation:
    draft = None
    if settings.draft_model_name and settings.draft_mode in ("model", "mtp"):
        draft = DraftOptions(
            folder=find_model(draft_model_dir, settings.draft_model_name),
            cache_mode=_cache_mode(settings.draft_cache_mode),
            rope_scale=settings.draft_rope_scale,
            rope_alpha=_alpha(settings.draft_rope_alpha),
            listed_as=listed_name(settings.draft_model_name),
        )
    return Speculation(
        draft,
        ngram=settings.draft_mode == "ngram",
        ngram_match_min=settings.ngram_match_min,
        most_tokens=min(settings.draft_num_tokens, MOST_DRAFT_TOKENS),
        mtp=None if draft else {"mtp": True, "disabled": False}.get(settings.draft_mode),
    )


def _cache_mode(mode: CacheMode | Literal["FP8"]) -> CacheMode:
    return "Q8" if mode == "FP8" else mode


def _alpha(alpha: float | Auto | None) -> float | None:
    return None if alpha == "auto" else alpha
