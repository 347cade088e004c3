"""From a chat to the engine's request."""

from dataclasses import replace

from common.generation import Event, GenerationRequest
from endpoints.assistant.chat import Chat
from endpoints.assistant.pieces import Answer, gather
from endpoints.assistant.reader import Reader
from endpoints.conversation import render_conversation
from endpoints.sampling import SamplerFields
from endpoints.state import ServedModel


class Turn:
    def __init__(self, served: ServedModel, chat: Chat, fields: SamplerFields) -> None:
        """`fields` are the samplers, limits and stops, with the preset applied.

        Renders and tokenises, so it belongs in a thread. Raises RequestError.
        """
        variables = {**chat.template_vars, "add_generation_prompt": chat.add_generation_prompt}
        if chat.tools and chat.tool_choice != "none":
            variables["tools"] = [tool.definition for tool in chat.tools]
        rendered = render_conversation(served, chat.messages, variables)
        fields = fields.model_copy(update={"stop": fields.stop + rendered.stops})
        tokenizer = served.model.tokenizer
        # It has no logprobs: a dialect adds them. Its prompt's length is the input's token count.
        self.request: GenerationRequest = replace(
            fields.request(tokenizer.encode(rendered.text), tokenizer),
            starts_text=chat.add_generation_prompt,
        )

    def reader(self) -> Reader:
        """A new one, for one choice."""
        return Reader()

    def answer(self, result: Event) -> Answer:
        """For one of `Job.results`."""
        return gather(self.reader().read(result))
