"""The server's Jinja against Jinja2: for any template it gives the same text, or refuses.

GRAMLINE_TEMPLATES=100000 tries that many random templates instead of a few hundred.
"""

import json
import os
import random
import time
import warnings

import pytest
from chat_models import ask
from harness import DEMO
from jinja2.sandbox import ImmutableSandboxedEnvironment

JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
# This is transformers' filter. Jinja's own sorts keys and escapes HTML.
JINJA.filters["tojson"] = lambda value, **options: json.dumps(
    value, **{"ensure_ascii": False} | options
)
VARIABLES = {
    "s": "\u2003 a,é,,晴😀\n\x1c",
    "e": "",
    "f": [0.1, -2.5, 100.0, 1e16, 123456789012345.6, 1e-4, 1.5e-5, 5e-324, 1 / 3, 0.0],
    "n": 3,
    "z": None,
    "l": ["a", "b", "c", "a"],
    "d": {"role": "user", "items": 1, "k": [1, -2]},
    "m": [{"role": "user", "x": 0}, {"role": "assistant", "x": 2}, {"role": "user"}],
}
KNOWN = r"""
{{ s.strip() }}|{{ s.lstrip() }}|{{ s.rstrip('\n\x1c😀') }}|{{ s | trim }}|{{ u | trim }}
{{ s.split(',') | join('+') }} {{ s.split(',', 1)[-1] }} {{ s.replace(',', '', 2) }} {{ '-'.join(l) }}
{{ s[4] }} {{ s[-3] }} {{ s[2:5] }} {{ s[::-2] }} {{ s | length }} {{ l[-9:9] | join }} {{ l[7] }}
{{ s.startswith(('x', '\u2003')) }} {{ s.endswith('a') }} {{ 'uSER' | capitalize }} {{ l.0.upper() }}
{{ -7 // 2 }} {{ -7 % 3 }} {{ 1 + 2 * n - 4 }} {{ 1 ~ 2 * n }} {{ true + 1 }} {{ n >= 3 }} {{ n < 3 }}
{{ e or z }} {{ n and 'y' }} {{ not n == 2 }} {{ 'a' not in l }} {{ 'k' in d }} {{ 'é' in s }}
{{ 'a' if u }}|{{ 'a' if e else 'b' if n else 'c' }} {{ (1, 2) == [1, 2] }} {{ {'a': {'b': 1}}.a.b }}
{{ u | default('x') }} {{ e | d('x', true) }} {{ z | default('x') }} {{ d.get('no') }} {{ d['items'] }}
{{ u is iterable }} {{ d is sequence }} {{ true is number }} {{ 1 is true }} {{ n is not odd }}
{{ m | selectattr('role', 'equalto', 'user') | list | length }} {{ (m | rejectattr('x') | first).x }}
{% for k, v in d.items() if v is not iterable %}{{ k }}={{ v }}{{ loop.length }}{% endfor %}
{% for x in l | reverse %}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.revindex0 }}{% endfor %}
{% for i in range(5, -1, -2) %}{% if i == 3 %}{% continue %}{% endif %}{{ i }}{% endfor %}
{% set a = 1 %}{% for x in l %}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}{{ x }}
{% set ns = namespace(a=0) %}{% for x in l %}{% set ns.a = ns.a + 1 %}{% endfor %}{{ ns.a }}
{% macro f(a, b=c, c=n) %}{{ a }}{{ b }}{{ c }}{{ x }}{% endmacro %}{% for x in l %}{{ f(1, c=2) }}{{ f(x) }}{% endfor %}
{% macro f(i) %}{{ i }}{{ f(i - 1) if i }}{% endmacro %}{% set t %}{{ f(3) }}{% endset %}{{ t * 1 if u else t }}
{{ 'a' "b" '\t\\\d\'\xe9\U0001F600' }} {{ '}}' }} {# {{ #} { } {{ 1.5 if u }}
{{ f | tojson }} {{ f[0] }} {{ f[0] is number }} {{ 'y' if f[-1] }} {{ f[1] == 'a' }} {{ u | items | list }}
{{ [s, '"\\\t\x08\x7f<', z, true, (1, {})] | tojson }} {{ (s ~ '\x7f') | tojson(ensure_ascii=true) }}
{{ [d, [], m] | tojson(indent=2) }} {{ d | tojson(indent=0) }} {{ d | tojson(separators=(',', ':')) }}
{{ [s, "'", '"\'', '\x08\xad\U000e0001', z, true, d] }} {{ m | string }} {{ '<' ~ l | tojson | safe }}
{{ l | map('upper') | join }} {{ m | map(attribute='role') | list }} {{ m | map('tojson') | join }}
"""  # noqa: E501
BOMBS = {
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "nesting",
    "{{ " + "(" * 5000 + " }}": "nesting",
    "{% if 1 %}" * 5000: "nesting",
    "{{ 1" + " + 1" * 5000 + " }}": "nesting",
    "{% set n = namespace(a='a') %}{% for i in range(99) %}{% set n.a = n.a + n.a %}{% endfor %}": (
        "too much time or memory"
    ),
    "{% set r = range(99999) | list %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}": (
        "too much time or memory"
    ),
    "{{ range(1, 2, 0) | first }}": "range",
    "{{ 999999999999999999 * 99 }}": "between an integer and an integer",
}


def ours(templates):
    return ask(DEMO, [{"template": template, "variables": VARIABLES} for template in templates])


def theirs(template):
    try:
        with warnings.catch_warnings(action="ignore"):
            return {"text": JINJA.from_string(template).render(VARIABLES)}
    except Exception:
        return None


def test_what_is_known_is_rendered():
    templates = KNOWN.strip().split("\n")
    for template, answer in zip(templates, ours(templates), strict=True):
        assert answer == theirs(template), template


def test_time_memory_and_depth_are_bounded():
    for cause, answer in zip(BOMBS.values(), ours(BOMBS), strict=True):
        assert cause in answer["error"]


def test_what_jinja_would_do_otherwise_is_refused():
    hidden = "{% for x in l %}{{ n }}{% endfor %}{% set n = 1 %}"
    twice = "{% set r = l | reverse %}{{ r | join }}{{ r | join }}"
    short = ["l in d", "d.items", "1 < n < 2", "u.a", "'<' + e | safe", "f[2] == 100"]
    for answer in ours([hidden, twice, *("{{ " + text + " }}" for text in short)]):
        assert "which the server does not know" in answer["error"]


def test_the_date_is_todays():
    before, (answer,) = time.strftime("%d %b %Y"), ours(["{{ strftime_now('%d %b %Y') }}"])
    assert answer["text"] in (before, time.strftime("%d %b %Y"))


# Each # of a form is filled with another form, or with an atom.
ATOMS = [
    *VARIABLES,
    *["u", "x", "a", "ns.v", "loop.index0", "0", "1", "-1", "true", "none"],
    *["','", "'a'", "'role'", "''", "[]", "l[0]", "m[1]"],
]
FORMS = [
    *(f"(# {symbol} #)" for symbol in ["+", "-", "*", "//", "%", "<", ">=", "in", "not in"]),
    *(f"# {symbol} #" for symbol in ["~", "==", "!=", "and", "or", "+"]),
    *(f"(#) | {name}" for name in ["trim", "length", "string", "list", "first"]),
    *(f"(#) | {name}" for name in ["last", "reverse", "lower", "join"]),
    *(f"(# is {name})" for name in ["defined", "none", "string", "mapping"]),
    *(f"(# is {name})" for name in ["iterable", "sequence", "number"]),
    *["(not #)", "(# if # else #)", "(# if #)", "[#, #]", "(#,)", "{'role': #}", "f(#)", "f(b=#)"],
    *["(#)[#]", "(#)[#:#]", "(#)[::#]", "(#).role", "(#).items", "(#).get(#)", "(#).split(#)"],
    *["(#).strip(#)", "(#).startswith(#)", "# | default(#)", "# | default(#, #)", "range(#)"],
    *["(#).replace(#, #)", "(#).join(#)", "# | selectattr(#)", "(#).items()", "(# is in #)"],
]
BLOCKS = [
    ["if #", "else", "endif"],
    ["if #", "elif #", "endif"],
    ["for x in l", "endfor"],
    ["for x in #", "endfor"],
    ["for x in m if #", "endfor"],
    ["set a", "endset"],
    ["set a = #"],
    ["set n = #"],
    ["set ns.v = #"],
    ["break"],
]
PRELUDE = "{% set ns = namespace(v=1) %}{% macro f(a, b=n) %}{{ a }}{{ b }}{% endmacro %}"
SPACES = ["", "", "\n", "  ", "\n  ", " \n", "\r\n\t", "t", "\n\n", "\xa0", " t "]


def random_template(rng):
    def fill(form, depth):
        head, *rest = form.split("#")
        choices = FORMS if depth else ATOMS
        return head + "".join(
            fill(rng.choice(rng.choice([choices, ATOMS])), depth - 1) + tail for tail in rest
        )

    def tag(opener, inside, closer):
        signs = rng.choices(["", "", "", "-", "" if opener == "{{" else "+"], k=2)
        before, after = rng.choices(SPACES, k=2)
        return f"{before}{opener}{signs[0]} {inside} {signs[1]}{closer}{after}"

    def statement(depth):
        if rng.random() < 0.1:
            return tag("{#", "note", "#}")
        if not depth or rng.random() < 0.4:
            return tag("{{", fill("#", 2), "}}")
        tags = [tag("{%", fill(words, 1), "%}") for words in rng.choice(BLOCKS)]
        return "".join(t + statements(depth - 1) for t in tags[:-1]) + tags[-1]

    def statements(depth):
        return "".join(statement(depth) for _ in range(rng.randint(1, 2)))

    return PRELUDE + statements(2)


@pytest.mark.timeout(0 if "GRAMLINE_TEMPLATES" in os.environ else 180)
def test_random_templates_give_jinjas_text_or_are_refused():
    rng = random.Random(1)
    templates = [
        random_template(rng) for _ in range(int(os.environ.get("GRAMLINE_TEMPLATES", 800)))
    ]
    rendered = [pair for pair in zip(templates, ours(templates), strict=True) if "text" in pair[1]]
    assert len(rendered) > len(templates) / 4
    wrong = [(template, answer) for template, answer in rendered if answer != theirs(template)]
    assert not wrong, sorted(wrong, key=lambda pair: len(pair[0]))[:5]
