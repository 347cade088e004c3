"""How every request body is read: leniently where clients differ, strictly where it matters."""

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticSerializationError, to_json

# Failing fast keeps a union cheap when a long list is tried against the wrong member.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


def expecting(description: str) -> WrapValidator:
    """For a union: one plain error, in place of one for each member."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {description}") from None

    return WrapValidator(validate)


# One text or several, each a string or token ids.
TextOrTexts = Annotated[
    str | TokenIds | list[str | TokenIds],
    Field(union_mode="left_to_right"),
    expecting("a string, a list of token ids, or a list of either"),
]


def listed(texts: Any) -> list[str | list[int]]:
    """For a TextOrTexts."""
    is_single = isinstance(texts, str) or not texts or isinstance(texts[0], int)
    return [texts] if is_single else list(texts)


class Body(BaseModel):
    """Unknown fields are ignored, and an empty value leaves an optional field unset."""

    model_config = ConfigDict(
        allow_inf_nan=False, protected_namespaces=(), use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        fields = cls.model_fields
        return {
            name: value
            for name, value in body.items()
            if value not in (None, "", [], {}) or (name in fields and fields[name].is_required())
        }

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_broken_text(cls, value: object) -> object:
        """JSON can spell half a surrogate pair, which no tokenizer, log or reply can take."""
        try:
            to_json(value)
        except PydanticSerializationError as error:
            is_text = "surrogate" in str(error)
            reason = "holds half a surrogate pair" if is_text else "is nested too deeply"
            raise ValueError(f"Input {reason}") from None
        return value
