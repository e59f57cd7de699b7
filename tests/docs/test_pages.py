"""Every page's links lead somewhere, and its examples work. `pages.py` describes the marks."""

import ast
import io
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from textwrap import indent

import pytest
import yaml

import longreach
import longreach.evals.compare  # It must bind `train` before any test replaces that.
import longreach.train
from longreach.cli.plugins import load_plugin
from longreach.evals.compare import load_plan
from tests.docs import shell
from tests.docs.pages import PAGES, ROOT, blocks
from tests.docs.stand_ins import HUB_MODEL, StandIns
from tests.serve.servers import running

SERVER = "http://127.0.0.1:8000"
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for name, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def anchors(page):
    prose = "".join(page.read_text("utf-8").split("```")[::2])  # A comment in code is no heading.
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"]({path}) |" not in readme] == []


def test_pages_that_the_code_names_exist():
    files = [
        file
        for folder in ("src", "configs", "examples")
        for pattern in ("*.py", "*.yaml")
        for file in (ROOT / folder).rglob(pattern)
    ]
    named = {name for f in files for name in re.findall(r"docs/[\w/-]+\.md", f.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    return StandIns(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An offline working folder with the repository's examples and configs."""
    for name in ("examples", "configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path)


@every_page
def test_examples_work(page, scratch, stand_ins, cli, monkeypatch):
    found, namespace = blocks(page), {}
    assert 2 * len(found) == page.read_text("utf-8").count("```"), "a fence was not understood"
    for block in found:
        if block.is_excerpt:
            whole = (ROOT / block.file).read_text("utf-8")
            indented = (indent(block.text, " " * depth) for depth in (0, 4, 8))
            assert any(text in whole for text in indented), f"{block} is out of date"
        elif block.file:
            Path(block.file).write_text(with_few_samples(block.text), "utf-8")
    for block in found:
        match block.language:
            case "python":
                run_python(block, namespace, stand_ins)
            case "sh":
                monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
                run_shell(block, cli, stand_ins)
            case "yaml":
                check_yaml(block)
            case other:
                assert other in ("text", "nginx"), f"{block} needs a language that is known here"


def with_few_samples(text):
    """No flag shrinks the test at the end of a plan's generated task."""
    return re.sub(r"^task: \{(?!.*samples)", "task: {samples: 1, ", text, flags=re.MULTILINE)


def run_python(block, namespace, stand_ins):
    # The blank lines make a traceback point into the page.
    source = "\n" * (block.line - 1) + block.text
    tree = ast.parse(source, block.page)
    if not block.runs:
        return
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    stand_ins.supply(value for value in constants if isinstance(value, str))
    with ExitStack() as stack:
        if SERVER in source:
            stand_ins.supply([HUB_MODEL])
            served = stack.enter_context(running(longreach.load(HUB_MODEL), reply_tokens=4))
            source = source.replace(SERVER, served.url).replace('"smol"', '"m"')
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(longreach.train, "train", train_briefly)
        exec(compile(source, block.page, "exec"), namespace)


def train_briefly(config, out, train=longreach.train.train, **options):
    shutil.rmtree(out, ignore_errors=True)
    return train(config.overridden(shell.MICRO_RUN), out, **options)


def run_shell(block, cli, stand_ins):
    for command in shell.commands(block.text):
        words = shell.quick(command)
        if not block.runs or words is None:
            continue
        out = command.value("--out")
        if out and "--resume" not in words:  # Examples on one page may be alternatives.
            shutil.rmtree(out, ignore_errors=True)
        stand_ins.supply(word for word in words if word != out)
        result = cli(*words)
        assert result.code == 0, f"{block}: longreach {' '.join(words)}\n{result.err}"


def check_yaml(block):
    path, keys = Path("example.yaml"), yaml.safe_load(block.text)
    path.write_text(block.text, "utf-8")
    if "blocks" in keys:
        load_plugin(ROOT / "examples" / "gated_average.py")
        longreach.architecture(path)
    elif "arms" in keys:
        load_plan(path, {}, {})
    else:
        longreach.train.load_config(path)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("longreach train --stepz 3", "--stepz"),
        ("torchrun --nproc-per-node 8 -m longreach trian", "trian"),
        ("for n in a b; do\n  X=$n longreach bench \\\n decode --sise $n &\ndone", "--sise"),
        ("longreach doctor && longreach serve m --prot 80  # a comment", "--prot"),
    ],
)
def test_a_stale_command_is_noticed(script, cause):
    with pytest.raises(Exception, match=cause):
        shell.commands(script)
