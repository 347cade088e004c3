"""Tool calls: each model family's syntax, as a grammar and as a parser."""

from endpoints.assistant.tools.definitions import spelt_out
from endpoints.assistant.tools.format import ToolFormat
from endpoints.assistant.tools.history import prepare_messages
from endpoints.assistant.tools.offer import Offer, make_offer
from endpoints.assistant.tools.recognition import format_of

__all__ = ["Offer", "ToolFormat", "format_of", "make_offer", "prepare_messages", "spelt_out"]
