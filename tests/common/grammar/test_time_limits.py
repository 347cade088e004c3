"""Grammars and templates that would run for minutes are stopped."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from common.errors import RequestError
from common.grammar import checks
from common.grammar.checks import UncheckedGrammar, run_check, time_limit
from common.grammar.constraints import regex_grammar, text_grammar
from common.templating import sandbox
from common.templating.templates import ChatTemplate
from endpoints.chat import Chat, Tool
from endpoints.chat.tools import make_offer, offer
from endpoints.chat.tools.json_calls import HERMES
from tests.server import ROOT

TANGLED = 'start: r0\n{}r19000: "b"?'.format(
    "".join(f'r{i}: r{i + 1} r{i + 1} | "a" r{i}\n' for i in range(19_000))
)


def test_a_tangled_grammar_is_refused_and_its_process_ends(monkeypatch):
    checker = psutil.Process(run_check("mine", os.getpid))
    with monkeypatch.context() as patch:
        patch.setattr(checks, "GRAMMAR_SECONDS", 0.2)
        with pytest.raises(RequestError, match=r"^mine .* more than 0\.2 s") as raised:
            text_grammar(TANGLED, "mine")
    assert (raised.value.param, checker.is_running()) == ("mine", False)
    assert regex_grammar("a+", "mine").lark == "start: /a+/"


@pytest.mark.skipif(psutil.WINDOWS, reason="Windows has no timer for CPU time")
def test_work_counts_and_waiting_does_not(monkeypatch):
    monkeypatch.setattr(checks, "GRAMMAR_SECONDS", 0.1)
    with time_limit("mine") as allowance:
        time.sleep(0.15)
        run_check("mine", time.sleep, 0.15)
        before = allowance.deadline
        run_check("mine", sum, range(10**5))
        assert allowance.deadline < before


def test_a_crash_refuses_one_grammar_and_an_idle_death_none():
    with pytest.raises(UncheckedGrammar, match="crashed"):
        run_check("mine", os._exit, 3)
    checker = psutil.Process(run_check("mine", os.getpid))
    checker.kill()
    checker.wait(60)
    assert run_check("mine", os.getpid) not in (checker.pid, os.getpid())


def test_all_tools_share_the_time_and_a_late_one_is_not_remembered_as_bad(monkeypatch):
    tools = [Tool(f"f{n}", parameters={"properties": {"a": {"const": n}}}) for n in range(1000)]
    with monkeypatch.context() as patch:
        patch.setattr(checks, "GRAMMAR_SECONDS", 0.01)
        patch.setattr(offer, "MILLISECONDS_A_TOOL", 0.01)
        with pytest.raises(UncheckedGrammar, match=r"^tools .* more than 0\.02 s"):
            make_offer(Chat([], tools), HERMES, None)
    functions = make_offer(Chat([], tools[:200]), HERMES, None).functions.values()
    assert [it.schema["properties"] for it in functions] == [
        {"a": {"const": n}} for n in range(200)
    ]


def test_a_script_needs_no_main_guard_and_leaves_no_checker_however_it_ends(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\nfrom common.grammar.checks import run_check\n"
        "print(run_check('a', os.getpid) != os.getpid(), flush=True)\nos._exit(0)"
    )
    # The checker holds the same stderr, so this returns only once it has gone.
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r if r | sum < a %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
    ],
)
def test_a_template_that_runs_away_is_stopped(monkeypatch, source):
    monkeypatch.setattr(sandbox, "TEMPLATE_SECONDS", 0.05)
    with pytest.raises(RequestError, match=r"took more than 0\.05 s"):
        ChatTemplate("test", source).render({})


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{% for a in range(99999) %}{{ text }}{% endfor %}", "8000000 characters"),
        ("{% set a %}{% for a in range(9999) %}{{ text }}{% endfor %}{% endset %}", "8000000"),
        (
            "{% set n = namespace(a='a') %}"
            "{% for _ in range(25) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
            "8000000",
        ),
        ("{% macro f(a, n) %}{{ n and f(a + a, n - 1) }}{% endmacro %}{{ f('a', 25) }}", "8000000"),
        ("{{ ('a' * 10**12) | length }}", "8000000"),
        ("{{ 9 ** (9 ** 9) }}", "4096 bits"),
    ],
)
def test_a_template_that_makes_too_much_is_stopped(source, limit):
    with pytest.raises(RequestError, match=limit):
        ChatTemplate("test", source).render({"text": "a" * 1000})
