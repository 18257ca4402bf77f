"""Schemas for the tests of structured output. Those in BOUNDED have only short values."""

import datetime
import decimal
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field, HttpUrl


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def string(**keywords):
    return {"type": "string", **keywords}


def integer(low, high, **keywords):
    return {"type": "integer", "minimum": low, "maximum": high, **keywords}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "gr\u00fcn"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    colour: Colour = Field(description="A $ref with a sibling")


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    title: Annotated[str, Field(max_length=4)] | None = None


class Event(BaseModel):
    at: datetime.datetime
    id: uuid.UUID
    lasts: datetime.timedelta


class Page(BaseModel):
    url: HttpUrl
    price: decimal.Decimal
    counts: dict[Colour, int]
    pair: tuple[bool, float]


class Tree(BaseModel):
    label: str
    children: list["Tree"]


DIGIT = integer(0, 9)
BOUNDED = {
    "boolean": {"type": "boolean"},
    "enum": {"enum": ['a "b"', "\u65e5\u672c\n", 1.5, None, [1, {"a": 2}]]},
    "typed enum": {"type": "integer", "enum": [1, "two", 3]},
    "range": integer(-17.5, 230.5),
    "multiples": integer(1, 500, multipleOf=7),
    "fraction": {"type": "number", "exclusiveMinimum": -0.25, "exclusiveMaximum": 0},
    "lengths": string(minLength=3, maxLength=6),
    "pattern": string(pattern=r"^[A-Z]{2}-\d{3}(\.x)?$"),
    "any characters": string(pattern="^\u00e9.{8}[^a-z ]{4}$"),
    "pattern and lengths": string(pattern="^[a-c]+$", minLength=2, maxLength=5),
    "dates": record(day=string(format="date"), time=string(format="time")),
    "addresses": record(ip=string(format="ipv4"), mail=string(format="email")),
    "types": {"type": ["string", "null", "integer"], "maxLength": 2, "minimum": 3, "maximum": 4},
    "list": {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    "tuple": {"prefixItems": [{"const": "x"}, DIGIT], "items": False, "minItems": 2},
    "optional": {"properties": dict.fromkeys("abc", DIGIT), "minProperties": 2},
    "unlisted": {"type": "object", "required": ["q"], "additionalProperties": DIGIT}
    | {"maxProperties": 1},
    "allOf": {"allOf": [record(a=DIGIT), record(b={"type": "null"}, a={"multipleOf": 3})]},
    "beside $ref": {"$ref": "#/$defs/a~1b", "maximum": 3, "$defs": {"a/b": {"minimum": 2}}},
    "beside anyOf": string(maxLength=3, anyOf=[{"minLength": 3}, {"pattern": "^z*$"}]),
    "oneOf": {"oneOf": [DIGIT, {"enum": ["a", "b"]}, {"const": "c"}]},
    "pydantic union": Owner.model_json_schema(),
    "pydantic formats": Event.model_json_schema(),
}
UNBOUNDED = {
    "anything": {},
    "object": {"type": "object"},
    "text": record(name=string(), age={"type": "integer", "minimum": 0}),
    "numbers": {"type": "array", "items": {"type": "number"}, "minItems": 1},
    "keys": {"patternProperties": {"^k[0-9]$": {"type": "boolean"}}, "additionalProperties": False},
    "pydantic page": Page.model_json_schema(),
    "pydantic tree": Tree.model_json_schema(),
}


TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
NAMES = ["a", "ab", "\u00e9"]
VALUES = [0, 1, 2.5, "a", "abc", None, True, [], {"a": 1}]


def random_schema(rng, depth=2):
    """Mixes keywords without regard for sense, as schemas that programs put together do."""

    def inner():
        return random_schema(rng, depth - 1) if depth else {"type": rng.choice(TYPES[2:])}

    def several():
        return [inner() for _ in range(rng.randint(1, 2))]

    def count():
        return rng.randint(0, 3)

    def bound():
        return rng.choice([-10, -1.5, -1, 0, 1e-7, 0.5, 1, 7, 1e12])

    families = {
        "object": {
            "properties": lambda: {name: inner() for name in rng.sample(NAMES, count())},
            "required": lambda: rng.sample(NAMES, rng.randint(0, 2)),
            "additionalProperties": lambda: rng.choice([True, False, inner()]),
            "patternProperties": lambda: {"^a": inner()},
            "propertyNames": lambda: rng.choice([{"maxLength": 1}, {"enum": NAMES}]),
            **dict.fromkeys(["minProperties", "maxProperties"], count),
        },
        "array": {"items": lambda: rng.choice([False, inner(), inner()]), "prefixItems": several}
        | dict.fromkeys(["minItems", "maxItems"], count),
        "string": {"pattern": lambda: rng.choice(["^.+$", "^a|b$", "^[^a]{2}$", "[^ ]", ""])}
        | dict.fromkeys(["minLength", "maxLength"], count),
        "number": {"multipleOf": lambda: rng.choice([1, 3, 4.0])}
        | dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound),
    }
    family = rng.choice(list(families))
    makers = {name: make for name, make in families[family].items() if rng.random() < 0.3}
    general = {
        "type": lambda: rng.choice([family, family, "integer", rng.sample(TYPES, 2)]),
        "enum": lambda: rng.sample(VALUES, 3),
        "const": lambda: rng.choice(VALUES),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], several),
    }
    makers |= {
        n: make for n, make in general.items() if rng.random() < (0.5 if n == "type" else 0.07)
    }
    return {name: make() for name, make in makers.items()}


def random_pattern(rng, depth=3):
    if depth == 0:
        return rng.choice(["a", "b", "-", "[cd]", "e"])
    parts = [random_pattern(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    repeat = rng.choice(["", "?", "?", "*", "+", "{2}", "{1,3}", "{0,2}", "{2,}"])
    return f"({rng.choice(['', '', '|']).join(parts)}){repeat}"
