"""What is public stays, what is new is recorded, and the manual uses nothing else."""

import ast
import re
import subprocess
import sys
from itertools import takewhile

import pytest
import yaml

from tests.docs.pages import PAGES, ROOT, blocks
from tests.docs.shell import command_line, leaves
from tests.docs.surface import LISTING, importable, name_of, surface

COMMANDS = leaves(command_line())


@pytest.fixture(scope="module")
def recorded():
    return yaml.safe_load(LISTING.read_text("utf-8"))


def losses(before, now):
    """What code that was written for the surface `before` would miss."""
    lost = []
    for section, entries in before.items():
        for entry, items in entries.items():
            if entry not in now[section]:
                lost.append(entry)
                continue
            old, new = (list(map(name_of, each)) for each in (items, now[section][entry]))
            lost += [f"{entry}: {name}" for name in old if name not in new]
            positional = list(takewhile(lambda name: name[0] != "*", old))
            is_call = section == "python" and "." in entry and entry not in importable()
            if is_call and set(old) <= set(new) and new[: len(positional)] != positional:
                lost.append(f"{entry}: the order of its arguments")
    return lost


def test_nothing_public_is_gone(recorded):
    assert losses(recorded, surface()) == [], "released names must keep working"


def test_everything_public_is_recorded(recorded):
    assert surface() == recorded, "update docs/api.md, and run `python -m tests.docs.surface`"


def test_a_removal_or_reordering_is_a_loss_and_an_addition_is_not():
    before = {"python": {"a.f": ["x", "y=1", "*", "z=2"], "a.g": []}}
    assert (
        losses(before, {"python": {"a.f": ["x", "y=3", "w=0", "*", "z=2"], "a.g": ["x=0"]}}) == []
    )
    assert losses(before, {"python": {"a.f": ["x", "y=1", "*"]}}) == ["a.f: z", "a.g"]
    assert losses(before, {"python": {"a.f": ["x", "*", "y=1", "z=2"], "a.g": []}}) == [
        "a.f: the order of its arguments"
    ]


def test_the_reference_names_everything_in_python_and_every_command_and_route(recorded):
    words = set(re.findall(r"[\w/{}-]+", (ROOT / "docs" / "api.md").read_text("utf-8")))
    names = {name for names in importable().values() for name in names}
    names |= {entry.rpartition(".")[2] for entry in recorded["python"]}
    names |= {entry.split()[-1] for entry in [*recorded["commands"], *recorded["server"]["routes"]]}
    assert names - words == set()


def internal_names(source):
    public, found = importable(), []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                found += [alias.name for alias in aliases if alias.name not in public]
            case ast.ImportFrom(module=module, names=aliases):
                found += [
                    f"{module}.{a.name}" for a in aliases if a.name not in public.get(module, ())
                ]
            case ast.Attribute(attr="network"):
                found.append("longreach.Model.network")
    return [name for name in found if name.startswith("longreach")]


def test_the_manual_and_the_examples_use_only_public_names():
    sources = {str(b): b.text for page in PAGES for b in blocks(page) if b.language == "python"}
    sources |= {path.name: path.read_text("utf-8") for path in (ROOT / "examples").glob("*.py")}
    used = {place: internal_names(source) for place, source in sources.items()}
    assert {place: names for place, names in used.items() if names} == {}


def test_every_command_and_option_has_a_sentence_of_help():
    helps = {name: command.help for name, command in COMMANDS.items()}
    for name, command in COMMANDS.items():
        helps |= {f"{name} {one.opts[0]}": one.help for one in command.params}
    sentence = re.compile(r"\S.*\.( +\[default: .+\])?", re.DOTALL)
    assert [name for name, text in helps.items() if not sentence.fullmatch(text or "")] == []


@pytest.mark.parametrize("flag", ["--json", "--device"])
def test_a_shared_flag_is_described_in_one_way(flag):
    options = (one for command in COMMANDS.values() for one in command.params if flag in one.opts)
    assert len({one.help.partition("[default")[0].strip() for one in options}) == 1


def test_every_help_is_printed_without_the_heavy_libraries():
    script = (
        "import sys\n"
        "sys.modules |= dict.fromkeys(['torch', 'numpy', 'matplotlib', 'uvicorn', 'tokenizers'])\n"
        "from longreach.cli import main\n"
        "for name in sys.argv[1:]:\n"
        "    try: main([*name.split(), '--help'])\n"
        "    except SystemExit as end: assert not end.code\n"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, "", *COMMANDS], text=True)
    assert printed.count("Usage: longreach") == 1 + len(COMMANDS)
