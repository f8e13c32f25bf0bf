"""The options, variables, names and messages in the manual are the product's own."""

import ast
import re
import shutil
import sys
from functools import cache

import pytest

from dgprecompile.cli.commands import _cli as command_line
from dgprecompile.engines import ENGINES
from tests.release.manual import PAGES, quoted, rows
from tests.support import ROOT, run

pytestmark = pytest.mark.quick

MANUAL = "\n".join(PAGES.values())
HOLE = "\0"


@cache
def strings():
    """Every string in the source that is not a docstring, with HOLE for each value that is filled in."""
    found = []
    for path in (path for package in ("dgprecompile", "symm_guard") for path in (ROOT / package).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                found.append("".join(part.value if isinstance(part, ast.Constant) else HOLE for part in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                found.append(re.sub("%[sd]", HOLE, node.value))
    return found


def options_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9](?![\w*-])", text))


def own_options():
    parameters = [parameter for command in command_line.commands.values() for parameter in command.params]
    return {name for each in parameters for name in (*each.opts, *each.secondary_opts) if name.startswith("--")}


def test_the_manual_has_every_command_and_option():
    listed = rows(PAGES["command-line"], "command | what it does")
    assert {name.split()[0] for row in listed for name in quoted(row[0])} == command_line.commands.keys()
    assert own_options() - options_in(MANUAL) == set()


def test_the_options_of_this_manual_and_of_the_last_one_exist():
    pages = [f"2487569:docs/{page}.md" for page in ("command-line", "serving", "caches")]
    last = run("git", "show", *pages).out if shutil.which("git") else ""
    assert options_in(" ".join(row[0] for row in rows(MANUAL + last, "option"))) - own_options() == set()


@pytest.mark.parametrize(("engine", "column"), [("sglang", 1), ("vllm", 2)])
def test_the_flags_that_are_said_to_change_kernels_are_followed(engine, column):
    listed = options_in(" ".join(row[column] for row in rows(PAGES["planning"].replace("| | SG", "| SG"), "SGLang")))
    followed = {spelling for flag in ENGINES[engine].flags.table().values() for spelling in flag.spellings}
    assert (
        len(listed) > 15
        and {flag for flag in listed if {flag, flag.replace("--no-", "--")}.isdisjoint(followed)} == set()
    )


def test_the_variables_are_read():
    named = {name for row in rows(MANUAL, "variable") for name in quoted(row[0])}
    named = {"DGPRECOMPILE" * name.startswith("_") + name for name in named}
    named |= set(re.findall(r"\bDGPRECOMPILE_[A-Z_]+[A-Z]", MANUAL))
    assert len(named) > 30 and named - set(strings()) == set()


def test_the_quoted_messages_are_printed():
    """`...` and a number stand for a value that is filled in."""
    page = PAGES["troubleshooting"]
    tables = [*rows(page, "`verify` says"), *rows(page, "what you see"), *rows(page, "the message says")]
    messages = {message for row in tables for message in quoted(row[0])}
    patterns = {text: f".*{HOLE}.*".join(map(re.escape, re.split(r"\.\.\.|\b\d+\b", text))) for text in messages}
    source = "\n".join(strings())
    assert len(messages) > 30 and [text for text in messages if not re.search(patterns[text], source)] == []


def test_the_python_names_import_without_side_effects():
    names = set(re.findall(r"\b(?:dgprecompile|warmup|symm_guard)\.[A-Za-z_]\w+(?=[(`])", MANUAL))
    names = {name for name in names if not name.endswith(".json")}
    script = f"""
import os, sys
before = dict(os.environ)
import dgprecompile, symm_guard, warmup
[getattr(module, name) for module in (dgprecompile, symm_guard, warmup) for name in module.__all__]
{"; ".join(sorted(names))}
print(os.environ == before, "torch" in sys.modules)
"""
    assert len(names) > 5 and run(sys.executable, "-c", script).ok().out == "True False\n"


@pytest.mark.parametrize("path", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda path: path.name)
def test_every_link_leads_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / (file or path.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], file
