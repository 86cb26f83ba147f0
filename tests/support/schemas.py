"""Varied JSON schemas, whose values are all short."""

import random

_NAMES = ["name", "id", "tags", "size", "type", "naïve", "a b", "items", "x-ray", "名前", "n", "name2", "$ref"]
_STRINGS = [
    {"maxLength": 6},
    {"minLength": 2, "maxLength": 4},
    {"pattern": "^[a-z]{2,4}-[0-9]{2}$"},
    {"pattern": r"^\d{1,3}(\.\d)?$"},
    {"pattern": "a|b/", "maxLength": 4},
    {"pattern": "^(yes|no)", "maxLength": 5},
    {"format": "date"},
    {"format": "uuid"},
    {"format": "ipv4"},
    {"enum": ["red", "redder", 'say "hi"', "it's", "", "None", "a\nb"]},
]
_CONSTANTS = [1, 2.5, None, True, "a", "1", [1, "b"], {"k": [None]}, -7, "\\"]


def random_schema(seed, kind=None):
    maker = _Maker(random.Random(seed))
    schema = maker.object(2) if kind == "object" else maker.any(2)
    return schema | ({"$defs": maker.definitions} if maker.definitions else {})


class _Maker:
    def __init__(self, generator):
        self.random, self.definitions = generator, {}

    def any(self, depth):
        scalars = [self.string, self.string, self.integer, self.number, self.constant, self.word, self.nullable]
        nested = [
            self.object,
            self.object,
            self.array,
            self.array,
            self.tuple,
            self.union,
            self.reference,
            self.mapping,
        ]
        return self.random.choice(scalars + [*nested, self.tree, self.both] * bool(depth))(depth - 1)

    def string(self, _):
        return {"type": "string", "description": "Some text"} | self.random.choice(_STRINGS)

    def integer(self, _):
        low = self.random.randint(-200, 200)
        bounds = self.random.choice([("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")])
        step = self.random.choice([{}, {"multipleOf": 3}])
        return {"type": "integer", bounds[0]: low, bounds[1]: low + self.random.randint(5, 900)} | step

    def number(self, _):
        low = self.random.randint(-50, 50) / 4
        bounds = self.random.choice([("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")])
        return {"type": "number", bounds[0]: low, bounds[1]: low + self.random.choice([0.5, 1, 100])}

    def constant(self, _):
        return self.random.choice(
            [{"const": self.random.choice(_CONSTANTS)}, {"enum": self.random.sample(_CONSTANTS, 3)}]
        )

    def word(self, _):
        return {"type": self.random.choice(["boolean", "null", ["boolean", "null"]])}

    def nullable(self, depth):
        return self.random.choice(
            [{"type": ["string", "null"], "maxLength": 4}, {"anyOf": [self.string(0), {"type": "null"}]}]
        )

    def object(self, depth):
        names = self.random.sample(_NAMES, self.random.randint(0, 4))
        properties = {name: self.any(depth) for name in names}
        required = [name for name in names if self.random.random() < 0.7]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    def mapping(self, depth):
        values = {"^[a-c]{1,2}$": self.any(depth)}
        return {"type": "object", "patternProperties": values, "additionalProperties": False, "maxProperties": 2}

    def array(self, depth):
        least = self.random.randint(0, 2)
        return {"type": "array", "items": self.any(depth), "minItems": least, "maxItems": self.random.randint(least, 3)}

    def tuple(self, depth):
        return {"type": "array", "prefixItems": [self.any(depth), self.any(0)], "items": False, "minItems": 2}

    def union(self, depth):
        return self.random.choice(
            [{"anyOf": [self.any(depth), self.any(depth)]}, {"oneOf": [self.string(0), self.integer(0)]}]
        )

    def both(self, _):
        return {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": self.random.randint(3, 99)}]}

    def reference(self, depth):
        target = self.any(depth)
        self.definitions[name := f"part{len(self.definitions)}"] = target
        return {"$ref": f"#/$defs/{name}"}

    def tree(self, _):
        properties = {"value": self.integer(0), "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}
        node = {"type": "object", "properties": properties, "required": ["value"], "additionalProperties": False}
        self.definitions["node"] = node
        return {"$ref": "#/$defs/node"}
