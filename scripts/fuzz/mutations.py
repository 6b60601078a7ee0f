"""Small random changes to bytes, to text and to the data that JSON can hold."""

import math
import re
from copy import deepcopy
from random import Random
from typing import Any

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 65536, 2**31, -(2**31), 2**40, 2**63, 10**30, 10**400]
FRACTIONS = [0.5, -0.0, 1e-320, 1e39, 1e308, math.inf, -math.inf, math.nan]
WORDS = [
    *("", " ", ".", "..", "../up", "/", "C:\\new", "~nobody", "a\0b", "\n", "\ud800", "\udc80", "\ufeff"),
    *("模型", "٣", "²", "İ", "null", "true", "DEFAULT", "???", "${", "${seed}", "%s", "{0}", "[red]"),
    *("object", "float16", "int64", "bool", "U9", "(9999,9999,9999)f8", "a" * 300, "9" * 5000),
]
_SYNTAX = [*"{}[]()<>:;,=\"'\\#*&!|-+.x\t\r\n", "/*", "//", "<<: ", "&a ", "*a", "!!int ", "\\U99999999"]
_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)


def odd_value(random: Random) -> Any:
    others: list[Any] = [None, True, False, [], {}, [[]], [0], [None], ["a"], {"a": 1}]
    return deepcopy(random.choice(random.choice([NUMBERS, NUMBERS, FRACTIONS, WORDS, WORDS, others])))


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def change_bytes(content: bytes, random: Random) -> bytes:
    changed = bytearray(content)
    for _ in range(_how_many(random)):
        at, length = random.randrange(len(changed) + 1), random.choice([1, 1, 2, 4, 8])
        match random.randrange(8):
            case 0:
                del changed[at : random.choice([at + length, len(changed)])]
            case 1:
                changed[at:at] = random.randbytes(length)
            case 2 | 3 | 4:
                number = random.choice([*NUMBERS, 12, 14, 2**31 - 1, 2**28]) % 256**length
                changed[at : at + length] = number.to_bytes(length, random.choice(["little", "big"]))
            case _:
                changed[at : at + length] = random.randbytes(length)
    return bytes(changed)


def change_text(text: str, random: Random) -> str:
    tokens = _TOKEN.findall(text) or [""]
    for _ in range(_how_many(random)):
        at = random.randrange(len(tokens))
        match random.randrange(8):
            case 0:
                tokens[at] = ""
            case 1:
                tokens[at] = random.choice(tokens)
            case 2:  # deep nesting, and what takes quadratic time
                run = random.choice(["".join(tokens[at : at + random.randint(1, 4)]), random.choice(_SYNTAX)])
                tokens[at] += run[:20] * random.choice([2, 100, 3000])
            case 3 | 4:
                tokens[at] = random.choice(_SYNTAX) + random.choice(["", tokens[at]])
            case _:
                digits = [index for index, token in enumerate(tokens) if token.isdigit()]
                tokens[random.choice([at, *digits[:1], *random.choices(digits or [at])])] = str(
                    odd_value(random)
                )
    return "".join(tokens)


def change_data(data: Any, random: Random) -> Any:
    """Changes `data` in place, and returns it."""
    for _ in range(_how_many(random)):
        holder, key = _some_place(data, random)
        if key is None:
            continue
        value = holder[key]
        match random.randrange(8):
            case 0:
                del holder[key]
            case 1:
                other, other_key = _some_place(data, random)
                holder[key] = deepcopy(other if other_key is None else other[other_key])
            case 2 if isinstance(holder, dict):
                holder[random.choice(WORDS)] = holder.pop(key)
            case 2:
                holder.insert(key, deepcopy(value))
            case 3 | 4 | 5 if type(value) is int:
                holder[key] = random.choice([value - 1, value + 1, value * 2, *NUMBERS])
            case _:
                holder[key] = odd_value(random)
    return data


def _some_place(data: Any, random: Random) -> tuple[Any, Any]:
    """A dict or list in `data` and a key of it, mostly that of a leaf. The key is None if `data` is empty."""
    holder, key, value = data, None, data
    while isinstance(value, dict | list) and value and (key is None or random.random() < 0.93):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        nested = [each for each in keys if isinstance(value[each], dict | list)]
        holder, key = value, random.choice([*keys, *nested * 3])
        value = holder[key]
    return holder, key


def _how_many(random: Random) -> int:
    return random.choice([1, 1, 1, 2, 4])
