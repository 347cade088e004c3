"""Turns one choice's events into pieces."""

from common.generation import Event
from endpoints.assistant.pieces import Content, Ending, Piece


class Reader:
    def read(self, event: Event) -> list[Piece]:
        """The pieces that are now certain, which may be none. The last event gives the rest."""
        pieces: list[Piece] = [Content(event.tokens)] if event.tokens else []
        if finish := event.finish:
            pieces.append(Ending("length" if finish.reason == "length" else "stop", finish))
        return pieces
