"""Finds out which parts of a rendered template came from its inputs.

Every control token has a bracket or a sign such as "<" or "|". So those characters of the inputs
are swapped for stand-ins, which survive any filter or slice, and the template is rendered again.
A template that searches its input, as for "</think>", sees through the stand-ins.
"""

import itertools
import re
import unicodedata
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# These are printable and have no case, so that repr and upper leave them alone.
STAND_INS = range(0x20000, 0x2A6D7)
SEARCHES = {"startswith", "endswith", "find", "rfind", "index", "rindex", "count"}
CUTS = {"split", "rsplit", "partition", "rpartition"}
TRIMS = {"strip", "lstrip", "rstrip", "removeprefix", "removesuffix"}


class Disguise:
    """The stand-ins for one rendering. `plain` is its text without them."""

    def __init__(self, plain: str, special_tokens: Mapping[str, Any]) -> None:
        used = set(plain)
        firsts = {token[:1] for token in special_tokens.values() if isinstance(token, str)}
        signs = {c for c in used if unicodedata.category(c) in ("Ps", "Pe", "Sm")}
        signs |= {c for c in firsts & used if not c.isalnum() and c not in "_ \n\t\"'\\"}
        self._signs = sorted(signs)
        self._unused = (code for code in STAND_INS if chr(code) not in used)
        self._tables: dict[str, dict[int, int]] = {}
        self.originals: dict[int, int] = {}

    def put_on(self, value: Any, writer: str) -> Any:
        if writer not in self._tables:
            table = self._tables[writer] = {ord(c): next(self._unused) for c in self._signs}
            self.originals |= {stand_in: sign for sign, stand_in in table.items()}
        if isinstance(value, str):
            return value.translate(self._tables[writer])
        if isinstance(value, Mapping):
            return {self.put_on(k, writer): self.put_on(v, writer) for k, v in value.items()}
        if isinstance(value, list | tuple):
            items = [self.put_on(item, writer) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value

    def spans(self, text: str, writer: str) -> list[int]:
        """Where the writer's stand-ins are, as byte offsets in the text without any."""
        stand_ins = "".join(map(chr, self._tables.get(writer, {}).values()))
        pieces = re.split(f"([{stand_ins}]+)", text)[:-1] if stand_ins else []
        sizes = (len(p.translate(self.originals).encode(errors="replace")) for p in pieces)
        return list(itertools.accumulate(sizes))


current: ContextVar[Disguise | None] = ContextVar("disguise", default=None)


def reveal(value: Any) -> Any:
    disguise = current.get()
    return value.translate(disguise.originals) if disguise and isinstance(value, str) else value


def restore_escapes(json_text: str) -> str:
    """With ensure_ascii, JSON escapes a stand-in, but would not have escaped its ASCII sign."""
    disguise = current.get()
    for stand_in, sign in disguise.originals.items() if disguise else ():
        units = chr(stand_in).encode("utf-16-be").hex()
        shown = chr(stand_in) if sign < 0x80 else f"\\u{sign:04x}"
        json_text = json_text.replace(f"\\u{units[:4]}\\u{units[4:]}", shown)
    return json_text


def _apply(text: str, method: str, *args: Any, **kwargs: Any) -> Any:
    """Finds places in the revealed text, and takes the pieces from the disguised one."""
    if method == "replace":
        old, new, *count = args
        count = count or list(kwargs.values())
        if not old:
            return text.replace(old, new, *count)
        return new.join(_apply(text, "split", old, *count))
    plain = reveal(text)
    result = getattr(plain, method)(*map(reveal, args), **kwargs)
    if method in SEARCHES:
        return result
    if method in TRIMS:
        start = 0 if method == "removesuffix" else plain.find(result)
        start = len(text) - len(result) if method == "removeprefix" else start
        return text[start : start + len(result)]
    separator = (args[0] if args else kwargs.get("sep")) if "split" in method else ""
    if separator is None:
        return getattr(text, method)(*args, **kwargs)
    starts = itertools.accumulate((len(part) + len(separator) for part in result), initial=0)
    return type(result)(text[at : at + len(part)] for at, part in zip(starts, result, strict=False))


class _RevealComparisons(NodeTransformer):
    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        sides: list[nodes.Compare | nodes.Operand] = [node, *node.ops]
        for side in sides:
            side.expr = nodes.Filter(side.expr, "_reveal", [], [], None, None, lineno=node.lineno)
        return node


class TracingSandbox(ImmutableSandboxedEnvironment):
    """Without a current disguise, it renders as its parent does."""

    def prepare(self, source: str) -> nodes.Template:
        self.filters["_reveal"] = reveal
        self.filters["replace"] = lambda text, old, new, count=None: _apply(
            str(text), "replace", str(old), str(new), -1 if count is None else count
        )
        tree: nodes.Template = _RevealComparisons().visit(self.parse(source))
        tree.set_environment(self)
        return tree

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
        if (
            current.get()
            and isinstance(text, str)
            and name in {*SEARCHES, *CUTS, *TRIMS, "replace"}
        ):
            # Jinja passes the variables of loops and blocks to every call.
            given = {k: v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")}
            return _apply(text, name, *args, **given)
        return super().call(context, function, *args, **kwargs)
