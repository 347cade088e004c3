"""Draft heads: a few layers that guess a model's next tokens from its own hidden states.

A head's row for position p reads the model's state at p and the token at p + 1, and guesses the
token at p + 2. For each further guess it reads a state of its own making, and its last guess.
There is one file for each kind.
"""

from loguru import logger

from backends.exl2.drafting.assistant import is_assistant, read_assistant
from backends.exl2.drafting.eagle3 import is_eagle3, read_eagle3
from backends.exl2.drafting.head import DraftHeadSpec
from backends.exl2.drafting.mtp import MtpSpec, find_mtp
from backends.exl2.spec.model import ModelSpec
from common.errors import LoadError
from common.protocol.loading import DraftOptions, LoadOptions
from common.storage.model_files import read_config

__all__ = ["DraftHeadSpec", "is_draft_head", "read_draft"]


def is_draft_head(options: DraftOptions) -> bool:
    """Whether the folder holds a head, which has no use for a tokenizer of its own."""
    config = read_config(options.folder)
    return is_eagle3(config) or is_assistant(config)


def read_draft(options: LoadOptions, main: ModelSpec) -> ModelSpec | DraftHeadSpec | None:
    """The draft model or head that is named, or else the model's own head. Raises LoadError."""
    if not (draft := options.speculation.draft):
        return _own_head(options, main)
    config = read_config(draft.folder)
    if is_eagle3(config):
        return read_eagle3(draft, config, main)
    if is_assistant(config):
        return read_assistant(draft, config, main)
    return ModelSpec.read(draft)


def _own_head(options: LoadOptions, main: ModelSpec) -> MtpSpec | None:
    settings = options.speculation
    if settings.ngram or settings.mtp is False:
        return None
    try:
        head = find_mtp(main)
    except LoadError as error:
        logger.warning("The model's MTP head is left out, since it cannot be read: {}", error)
        return None
    if head is None and settings.mtp:
        logger.warning("draft_model.draft_mode is mtp, but the model's folder has no MTP head.")
    # Most quantisers pass the head over. Its rounding cannot change a reply, and only quantised
    # experts run inside graphs. But these two kernels would decode int8 anew at every step.
    rounds = main.weights.is_quantised and options.kernel not in ("exllamav2", "torch")
    return head.rounded() if head and rounds else head
