"""From a chat to the engine's request."""

from dataclasses import replace

from backends.checks import check_prefix
from common.constraints import json_grammar
from common.errors import RequestError
from common.generation import Event, GenerationRequest
from endpoints.assistant.chat import Chat
from endpoints.assistant.pieces import Answer, gather
from endpoints.assistant.prompt import write_prompt
from endpoints.assistant.reader import Layout, Reader
from endpoints.assistant.tools import format_of, make_offer, prepare_messages, spelt_out
from endpoints.conversation import require_template
from endpoints.sampling import SamplerFields
from endpoints.state import ServedModel


class Turn:
    def __init__(self, served: ServedModel, chat: Chat, fields: SamplerFields) -> None:
        """`fields` are the samplers, limits and stops, with the preset applied.

        Renders, tokenises and compiles, so it belongs in a thread. Raises RequestError.
        """
        template, settings = require_template(served), served.setup.chat
        syntax = format_of(template, settings.tool_format)
        chat = replace(chat, messages=prepare_messages(chat, template, syntax))
        try:
            prompt = write_prompt(served, chat)
        except RequestError:
            if not chat.tools:
                raise
            prompt = write_prompt(served, replace(chat, tools=[*map(spelt_out, chat.tools)]))
        fields = fields.model_copy(update={"stop": fields.stop + prompt.stops})
        tokenizer = served.model.tokenizer
        request = fields.request(tokenizer.encode(prompt.text), tokenizer)
        answer = request.grammar
        if chat.output_schema is not None:
            answer = json_grammar(chat.output_schema, "response_format")
        offer = make_offer(chat, syntax, answer)
        # It has no logprobs: a dialect adds them. Its prompt's length is the input's token count.
        self.request: GenerationRequest = replace(
            request,
            starts_text=chat.add_generation_prompt and not prompt.prefix,
            grammar=offer.grammar if offer else answer,
            reasoning=prompt.reasoning,
            reply_prefix=prompt.prefix,
        )
        check_prefix(self.request)
        self._layout = Layout(
            prompt.reasoning,
            settings.reasoning_header,
            offer,
            answer is not None,
            prompt.prefix,
            prompt.follows_block,
        )

    def reader(self) -> Reader:
        """A new one, for one choice."""
        return Reader(self._layout)

    def answer(self, result: Event) -> Answer:
        """For one of `Job.results`."""
        return gather(self.reader().read(result))
