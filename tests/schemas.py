"""Ten varied JSON schemas, and a judge of replies that shares nothing with llguidance."""

import json

from jsonschema import Draft202012Validator


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def text(longest):
    return {"type": "string", "maxLength": longest}


def listed(item, least, most):
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


def whole(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


SCHEMAS = {
    "a person": record(name=text(24), age=whole(0, 120), member={"type": "boolean"}),
    "an order": record(
        customer=record(name=text(16), address=record(city=text(12), floor=whole(-2, 40))),
        items=listed(record(what=text(10), count=whole(1, 9)), 1, 2),
    ),
    "a mood": {"enum": ["happy", "sad", 'so-"so"', None, 3, [1, 2]]},
    "a tree": {
        "$ref": "#/$defs/node",
        "$defs": {
            "node": record(
                value=whole(0, 9), next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}
            )
        },
    },
    "a measurement": record(
        celsius={"type": "number", "minimum": -12.5, "maximum": 41.25},
        step=whole(10, 500) | {"multipleOf": 5},
        code={"type": "string", "minLength": 3, "maxLength": 5},
    ),
    "a city": record(
        größe={"enum": ["groß", "klein"]}, 名前={"enum": ["東京", "Reykjavík", "🙂"]}, ñ=text(8)
    ),
    "a booking": record(
        day={"type": "string", "format": "date"},
        seat={"type": "string", "pattern": "^[A-F][1-9][0-9]?$"},
        host={"type": "string", "format": "ipv4"},
    ),
    "a shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius=whole(1, 99)),
            record(kind={"const": "box"}, sides=listed(whole(1, 99), 2, 3)),
        ]
    },
    "a row": {
        "type": "array",
        "prefixItems": [text(10), {"type": ["boolean", "null"]}, whole(-999, -1)],
        "items": False,
        "minItems": 3,
    },
    "a note": {
        "type": "object",
        "properties": {"title": {"type": "string"}, "stars": whole(1, 5)},
        "required": ["title"],
        "additionalProperties": False,
    },
}


def is_valid(reply, schema):
    try:
        value = json.loads(reply)
    except ValueError:
        return False
    formats = Draft202012Validator.FORMAT_CHECKER
    return Draft202012Validator(schema, format_checker=formats).is_valid(value)
