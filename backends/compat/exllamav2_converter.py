"""What 0.1.0 offered for running exllamav2's converter, which `tortie convert` no longer does."""

import importlib
import json
import sys

from backends.compat import exllamav2_library as library
from backends.exl2.config.families import WRAPPERS
from backends.exl2.conversion.layout import with_older_keys
from backends.exl2.conversion.source import Source
from common.storage.model_files import text_config

CONVERTER = (sys.executable, "-u", "-P", library.__file__)
_LONGEST_ROW, _ROW_UNIT = 2048, 128  # tokens: its calibration rows are made of such units


def why_unreadable(source: Source) -> str | None:
    """Why exllamav2 cannot read this model correctly, or None if it can."""
    if left_over := source.checkpoint.left_over:
        return f"exllamav2 would mix in the shards of another copy, such as {left_over[0].name}"
    if source.weights.is_quantised:
        return "exllamav2 converts only unquantised weights"
    try:
        importlib.import_module("exllamav2.conversion.tokenize")  # needs pandas and fastparquet
        exllamav2 = importlib.import_module("exllamav2")
        with library.corrected(json.dumps(with_older_keys(source.config, source.shape))):
            config = exllamav2.ExLlamaV2Config(str(source.folder))
            exllamav2.ExLlamaV2Tokenizer(config)
    except Exception as error:  # it raises every kind, asserts too
        return f"exllamav2 cannot start on this model ({type(error).__name__}: {error})"
    shape = source.shape
    if (config.arch.arch_string, config.num_key_value_heads) != (shape.name, shape.kv_heads):
        return f"exllamav2 would take this {shape.name} for another kind of model"
    if shape.name in WRAPPERS and text_config(source.config).get("model_type") != "mistral":
        return "exllamav2 would take its text model for a Mistral"
    if not row_length(source):
        return f"its text comes in rows of {_ROW_UNIT} tokens or more, too long for this model"
    return None


def row_length(source: Source) -> int:
    """Returns the tokens in a calibration row, or 0 if none fits. Beyond the context exllamav2
    reads past its RoPE table, and beyond a sliding window it is wrong."""
    longest = min(_LONGEST_ROW, source.shape.context, *filter(None, source.shape.windows))
    return longest - longest % _ROW_UNIT
