"""TabbyAPI's keys that Tortie accepts but does not act on, and what happens instead.

Delete a key's entry when its feature is built, and run `python3 start.py export-config`.
"""

from collections.abc import Mapping

from loguru import logger

from common.config.schema import SECTION_OF, SECTIONS, Config
from common.protocol.loading import MOST_DRAFT_TOKENS

_INSTEAD = {
    "Tortie's own engine runs the model": "backend",
    "a reply always claims cache as it grows": "output_chunking",
    "GPUs exchange data through host memory": "tensor_parallel_backend",
    "the draft model lives on the last GPU in use, with the head": "draft_gpu_split",
    "torch's default allocator is used": "cuda_malloc_async",
    "recurrent states share host_cache_size": "sysmem_recurrent_cache",
    "the server runs at normal priority": "realtime_process_priority",
    "the log goes to standard error alone": "seqlog seqlog_server_url seqlog_api_key",
}
INACTIVE = {key: instead for instead, keys in _INSTEAD.items() for key in keys.split()}


def warn_of_inactive_keys(config: Config) -> None:
    for _, section in config:
        warn_of_inactive_values(dict(section))


def warn_of_inactive_values(values: Mapping[str, object]) -> None:
    """Logs a warning for each inactive key that is off its default, and each unsupported value."""
    for key, value in values.items():
        if (key, value) == ("backend", "exllamav3"):  # it gets what it asks for: EXL3 models run
            continue
        if key in INACTIVE and value != SECTIONS[SECTION_OF[key]].model_fields[key].default:
            logger.warning("{}.{} has no effect: {}.", SECTION_OF[key], key, INACTIVE[key])
        elif instead := _instead_of_value(key, value):
            logger.warning("{}.{}: {} {}.", SECTION_OF[key], key, value, instead)


def _instead_of_value(key: str, value: object) -> str | None:
    match key, value:
        case "cache_mode" | "draft_cache_mode", "FP8":
            return "is taken as Q8"
        case "draft_num_tokens", int(tokens) if tokens > MOST_DRAFT_TOKENS:
            return f"is taken as {MOST_DRAFT_TOKENS}, the most that a step checks"
    return None
