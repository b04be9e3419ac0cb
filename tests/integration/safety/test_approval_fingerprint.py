"""A deploy that changes anything that an approval rule reads changes the rule's fingerprint."""

import subprocess
import sys

import pytest

PREAMBLE = """
import datetime, decimal, enum, functools, math, os, pathlib, re, types
from errands.toolkit.approval_fingerprint import fingerprint_rule
"""
# (source, old value, new value), where each value replaces VALUE in the source.
RULES = {
    "tuple": ('ALLOWED = VALUE\nrule = lambda input: input["to"] not in ALLOWED', '("a",)', '("a", "b")'),
    "set": ('ALLOWED = VALUE\nrule = lambda input: input["to"] not in ALLOWED', 'set("abcdef")', 'set("abcdeg")'),
    "set literal": ('rule = lambda input: input["to"] in VALUE', '{"a", "b", "c"}', '{"a", "b"}'),
    "nested dict": ('LIMITS = {"eur": [VALUE]}\nrule = lambda input: input["n"] > LIMITS.get("eur")[0]', "1", "2"),
    "swapped limits": ('LOW, HIGH = VALUE\nrule = lambda input: LOW < input["n"] < HIGH', "1, 9", "9, 1"),
    "operator": ('rule = lambda input: input["n"] VALUE 5', ">", ">="),
    "pattern": ('SAFE = re.compile(VALUE)\nrule = lambda input: not SAFE.match(input["to"])', '"a"', '"a|b"'),
    "decimal": ('LIMIT = decimal.Decimal(VALUE)\nrule = lambda i: decimal.Decimal(i["n"]) > LIMIT', "1", "2"),
    "date": ('END = datetime.date(VALUE, 1, 1)\nrule = lambda i: datetime.date.fromisoformat(i["d"]) > END', "1", "2"),
    "helper": (
        'N = VALUE\ndef is_large(n): return n > N or is_large(n - 1)\nrule = lambda i: is_large(i["n"])',
        "1",
        "2",
    ),
    "default": ('rule = lambda input, limit=VALUE: math.fabs(input["n"]) > limit', "1", "2"),
    "closure": ('rule = (lambda limit: lambda i: any(n > limit for n in i["n"]))([VALUE][0])', "1", "2"),
    "generator": ('N = [VALUE]\nrule = lambda input: any(n in N for n in input["n"])', "1", "2"),
    "partial": ('rule = functools.partial(lambda limit, input: input["n"] > limit, VALUE)', "1", "2"),
    "module": (
        'settings = types.ModuleType("settings")\nsettings.N = [VALUE]\nrule = lambda i: i["n"] in settings.N',
        "1",
        "2",
    ),
    "class": ('class Policy:\n  N = (VALUE,)\nrule = lambda input: input["n"] in Policy.N', "1", "2"),
    "enum": ('class Limit(enum.Enum):\n  EUR = VALUE\nrule = lambda input: input["n"] > Limit.EUR.value', "1", "2"),
    "instance": (
        "class Rule:\n  def __init__(self): self.allowed = [VALUE]\n  def check(self, n): return n in self.allowed\n"
        '  def __call__(self, input): return any(self.check(n) for n in input["n"])\nrule = Rule()',
        "1",
        "2",
    ),
}
UNVERIFIABLE_RULES = [
    'BASE = pathlib.Path("/")\nrule = lambda input: input["to"] in (BASE / "allowed").read_text()',
    'rule = lambda input: input["to"] in os.path.expandvars("$ALLOWED")',
    'rule = lambda input: input["n"] > int(os.environ["LIMIT"])',
    'rule = lambda input: input["n"] > int(os.getenv("LIMIT"))',
    'rule = lambda input: input["to"] in open("allowed").read()',
    'FILE = pathlib.Path("allowed")\nrule = lambda input: input["to"] in FILE.read_text()',
    "def rule(input):\n  from policy import is_allowed\n  return not is_allowed(input)",
    'settings = types.ModuleType("settings")\nrule = lambda input: getattr(settings, input["name"])',
    "class Policy:\n  limit = property(lambda self: 1)\npolicy = Policy()\nrule = lambda i: i['n'] > policy.limit",
]


def fingerprint_in_new_process(sources):
    script = PREAMBLE + "".join(f"{source}\nprint(fingerprint_rule(rule))\n" for source in sources)
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()


@pytest.fixture(scope="module")
def fingerprints():
    """By rule name: the fingerprints of the original, the moved and the changed rule."""
    old_sources = [source.replace("VALUE", value) for source, value, _ in RULES.values()]
    new_sources = [source.replace("VALUE", value) for source, _, value in RULES.values()]
    deploys = map(
        fingerprint_in_new_process, (old_sources, [f"\nUNRELATED = 1\n{source}" for source in old_sources], new_sources)
    )
    return dict(zip(RULES, zip(*deploys, strict=True), strict=True))


@pytest.mark.parametrize("name", RULES)
def test_fingerprint_changes_only_when_the_rule_changes(fingerprints, name):
    original, moved, changed = fingerprints[name]
    assert original == moved != changed


def test_rule_that_reads_external_state_has_a_different_fingerprint_in_each_process():
    first, second = (fingerprint_in_new_process(UNVERIFIABLE_RULES) for _ in range(2))
    assert [source for source, *pair in zip(UNVERIFIABLE_RULES, first, second, strict=True) if pair[0] == pair[1]] == []
