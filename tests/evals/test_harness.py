import json
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import yaml

from longreach import Model, load
from longreach.errors import LongreachError
from longreach.objectives import likelihoods
from tests.hub import SMOL, require
from tests.models import micro_model, micro_spec
from tests.text.folders import KINDS, llama_folder
from tests.text.templates import untagged

lm_eval = pytest.importorskip("lm_eval")
transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from longreach.evals.harness import HarnessModel  # noqa: E402
from longreach.evals.suites import SUITES  # noqa: E402
from longreach.text import ByteTokenizer, SubwordTokenizer  # noqa: E402

PAIRS = [("The sky is", " blue"), ("", "Start"), ("Ends in a space ", "so"), ("long " * 20, "cut")]


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A random Llama under the harness's own model, and under ours."""
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 257}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, initializer_range=0.3, bos_token_id=None, eos_token_id=256
    )
    llama = transformers.LlamaForCausalLM(config)
    llama.lm_head.weight.data[128:] = 0  # It then writes ASCII.
    llama.save_pretrained(folder)
    ByteTokenizer().save(folder)
    theirs = HFLM(str(folder), device="cpu", dtype="float32", max_length=48)
    return theirs, HarnessModel(load(folder), max_length=48, batch_size=3)


def test_likelihoods_equal_the_harnesss_own(both):
    written = both[0].generate_until(requests(("Say", {"until": [], "max_gen_toks": 3})))[0]
    theirs, ours = (lm.loglikelihood(requests(*PAIRS, ("Say", written))) for lm in both)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], rel=1e-4)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    assert ours[-1][1]


def test_rolling_likelihoods_equal_the_harnesss_own(both):
    theirs, ours = (lm.loglikelihood_rolling(requests(("word " * 25,), ("short",))) for lm in both)
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_each_generation_has_its_own_stops_and_limit(both):
    free = both[0].generate_until(requests(("Once", {"until": [], "max_gen_toks": 12})))[0]
    mixed = requests(
        ("Once", {"until": [free[4:6]], "max_gen_toks": 12}),
        ("Once", {"until": ["never there"], "max_gen_toks": 12}),
        ("long " * 20, {"until": [], "max_gen_toks": 5, "do_sample": False, "temperature": 1}),
    )
    theirs, ours = (lm.generate_until(mixed) for lm in both)
    assert ours == theirs == [both[1].generate_until([request])[0] for request in mixed]
    assert len(ours[0]) <= 4 < len(ours[1])


def test_a_chat_is_rendered_as_the_model_would_be_prompted():
    model = micro_model("transformer")
    lm, chat = HarnessModel(model), [{"role": "user", "content": "Hé?"}]
    prompt = lm.apply_chat_template(chat)
    assert lm.tok_encode(prompt) == model.tokenizer.encode_chat(chat)
    begun = [*chat, {"role": "assistant", "content": " So"}]
    assert lm.apply_chat_template(begun, add_generation_prompt=False) == prompt + " So"


@pytest.fixture
def suites_only(monkeypatch):
    """Has the harness index the suites' folders, and not its thousands of other tasks."""
    folders = "lambada hellaswag piqa arc winogrande openbookqa super_glue/boolq longbench"
    names = [*folders.split(), "ruler", "babilong"]
    paths = [Path(lm_eval.__file__).parent / "tasks" / name for name in names]

    def manager(include_defaults, **options):
        return TaskManager(include_path=paths * include_defaults, include_defaults=False, **options)

    monkeypatch.setattr(lm_eval.tasks, "TaskManager", manager)
    return manager


def test_the_suites_name_tasks_that_the_harness_has(suites_only):
    assert [len(suite.tasks) for suite in SUITES.values()] == [8, 16]
    known = set(suites_only(True).all_tasks)
    assert {name for suite in SUITES.values() for name in suite.tasks} <= known


def test_the_short_suite_scores_items_in_its_tasks_formats(cli, suites_only, monkeypatch, tmp_path):
    def item(answer):
        """The fields of all eight data sets. The two items differ only in the right answer."""
        choices = {"label": ["A", "B"], "text": ["up", "in"]}
        texts = ["text", "goal", "question", "question_stem", "passage", "activity_label", "ctx_a"]
        return dict.fromkeys([*texts, "ctx_b"], "Go on") | {
            "sol1": "up",
            "sol2": "in",
            "endings": ["up", "in"],
            "label": answer,
            "choices": choices,
            "answerKey": "AB"[answer],
            "sentence": "Go _ now",
            "option1": "up",
            "option2": "in",
            "answer": "12"[answer],
        }

    def load_dataset(path, **options):
        items = datasets.Dataset.from_list([item(0), item(1)])
        items = items.remove_columns("choices") if "hellaswag" in path else items
        return datasets.DatasetDict(train=items, validation=items, test=items)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    micro_model("transformer").save(tmp_path / "model")
    run = cli("eval", tmp_path / "model", "--task", "short", "--json", "--plot", tmp_path / "p.svg")
    figures = json.loads(run.out)
    accuracies = {name: metrics["acc"]["mean"] for name, metrics in figures["tasks"].items()}
    assert accuracies == dict.fromkeys(SUITES["short"].tasks, 0.5) | {"lambada_openai": 0}
    assert figures["average"]["mean"] == 3.5 / 8 and (tmp_path / "p.svg").stat().st_size


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "LlamaTokenizerFast"])
def test_prompts_follow_the_tokenizers_file_whatever_class_is_named(named, tmp_path):
    steps = tokenizers.pre_tokenizers
    vocabulary = {"Ġ": 0, "1": 1, "a": 2, "ĠĠ": 3, "<|endoftext|>": 4, "Ċ": 5}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "Ġ")]))
    backend.pre_tokenizer = steps.Sequence(
        [steps.Digits(), steps.ByteLevel(add_prefix_space=False)]
    )
    Model(micro_spec("transformer"), SubwordTokenizer(backend, 4)).save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    for lm in (HarnessModel(tmp_path, device="cpu"), HarnessModel(load(tmp_path), source=tmp_path)):
        assert lm.tok_encode("a  1\n") == [2, 3, 1, 5]
        assert lm.get_model_info()["model_source"] == str(tmp_path)


def assert_same_scores(theirs, ours, asked):
    expected, actual = (lm.loglikelihood(requests(*asked)) for lm in (theirs, ours))
    assert [score for score, _ in actual] == pytest.approx([s for s, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]


@pytest.mark.parametrize("kind", KINDS)
def test_subword_scores_equal_the_harnesss_own_with_and_without_a_template(kind, tmp_path):
    template = untagged("headers").replace("<|end|>", "</s>")
    folder = llama_folder(tmp_path, kind, chat_template=template, pad_token="</s>")
    theirs = HFLM(str(folder), device="cpu", dtype="float32", max_length=256)
    ours = HarnessModel(folder, device="cpu", max_length=256)
    asked = [{"role": "user", "content": "the sky?"}]
    begun = [*asked, {"role": "assistant", "content": "the sky is"}]
    chats = [theirs.apply_chat_template(asked), theirs.apply_chat_template(begun, False)]
    assert chats == [ours.apply_chat_template(asked), ours.apply_chat_template(begun, False)]
    assert ours.chat_template(True) == template
    contexts = ["the sky is", "to be or ", "<s>to", "", *chats]
    assert_same_scores(theirs, ours, list(product(contexts, [" blue", " to be</s>"])))
    prompts = requests(
        *((text, {"until": ["the"], "max_gen_toks": 5}) for text in contexts if text)
    )
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    rolled = [lm.loglikelihood_rolling(requests(("to be, or not",))) for lm in (theirs, ours)]
    assert rolled[1] == pytest.approx(rolled[0], rel=1e-4)
    for begins in (True, False):
        theirs = HFLM(str(folder), device="cpu", dtype="float32", add_bos_token=begins)
        ours = HarnessModel(ours.model, add_bos_token=begins)
        assert_same_scores(theirs, ours, [("the sky is", " blue"), ("", "to be")])


def test_a_token_that_spans_the_join_is_scored(tmp_path):
    lm = HarnessModel(llama_folder(tmp_path, "sentencepiece"), device="cpu")
    spanning, whole = lm.loglikelihood(requests(("to be or not t", "o"), ("to be or not", " to")))
    assert spanning == whole and whole[0] < 0


@pytest.mark.hub
def test_smollm2_gets_the_harnesss_own_scores():
    require(SMOL, "model.safetensors")
    theirs, ours = HFLM(SMOL, device="cpu", dtype="float32"), HarnessModel(SMOL, device="cpu")
    chat = [{"role": "user", "content": "What is 2 + 2?"}]
    prompt = ours.apply_chat_template(chat)
    assert prompt == theirs.apply_chat_template(chat)
    assert_same_scores(theirs, ours, [("Two plus two is", " four"), (prompt, "Four"), ("", "Hi")])
    right, wrong = ours.loglikelihood(requests(*(("Two plus two is fou", end) for end in "rl")))
    assert wrong[0] < right[0] < 0 and not wrong[1]


def test_the_harnesss_usual_arguments_are_taken(monkeypatch, tmp_path):
    micro_model("transformer").save(tmp_path)
    usual = f"pretrained={tmp_path},revision=main,trust_remote_code=True,add_bos_token=False"
    given = {"batch_size": "auto:2", "max_batch_size": 8, "device": "cpu"}
    lm = HarnessModel.create_from_arg_string(usual, given)
    assert lm.batch_size == 8
    expected = lm.loglikelihood(requests(*PAIRS))

    def cramped(*arguments, batch_size, **options):
        if batch_size > 2:
            raise torch.OutOfMemoryError
        return likelihoods(*arguments, batch_size=batch_size, **options)

    monkeypatch.setattr("longreach.evals.harness.likelihoods", cramped)
    scores = [score for score, _ in lm.loglikelihood(requests(*PAIRS))]
    assert scores == pytest.approx([score for score, _ in expected], rel=1e-4)
    with pytest.raises(torch.OutOfMemoryError):
        HarnessModel(lm.model, batch_size=4).loglikelihood(requests(*PAIRS))
    with pytest.raises(LongreachError, match="only a hub name has a revision"):
        HarnessModel(tmp_path, revision=1000)
    with pytest.raises(LongreachError, match="did you mean 'max_length'"):
        HarnessModel(lm.model, max_len=8)


def test_ruler_makes_its_text_for_each_length(cli, suites_only, monkeypatch, tmp_path):
    # All of RULER imports the needles' word lists, which take seconds, and a download.
    words = SimpleNamespace(_categories=dict.fromkeys(["nouns", "adjectives", "verbs"], "ab"))
    monkeypatch.setitem(sys.modules, "wonderwords", SimpleNamespace(RandomWord=lambda: words))
    monkeypatch.setattr("nltk.download", lambda name: None)
    folder, prompts = llama_folder(tmp_path, "byte-level"), []
    generate = HarnessModel.generate_until

    def watched(lm, asked):
        prompts.extend(len(lm.tok_encode(request.args[0])) for request in asked)
        return generate(lm, asked)

    monkeypatch.setattr(HarnessModel, "generate_until", watched)
    command = ["eval", folder, "--task", "harness", "--samples", 1, "--json", "--tasks"]
    figures = json.loads(cli(*command, "ruler_fwe", "--lengths", "500,600", "--chat").out)
    assert list(figures["tasks"]["ruler_fwe"]) == ["500", "600"]
    assert 400 < prompts[0] < prompts[1] < 750
    assert "must fit in 500 tokens" in cli(*command, "ruler_vt").err


def test_babilong_runs_at_the_lengths_that_are_asked_for(cli, suites_only, monkeypatch, tmp_path):
    names = []

    def load_dataset(path, name, split):
        names.append(name)
        return datasets.Dataset.from_list([{"input": "a", "question": "b", "target": "c"}] * 4)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    micro_model("transformer").save(tmp_path)
    command = ["eval", tmp_path, "--task", "harness", "--samples", 1, "--json", "--tasks"]
    figures = json.loads(cli(*command, "babilong_qa1", "--lengths", "4k,16k").out)
    assert names == ["4k", "16k"]
    assert list(figures["tasks"]["babilong_qa1"]) == ["acc@4096", "acc@16384"]
    assert "needs --lengths" in cli(*command, "babilong_qa1").err


def test_middle_truncation_keeps_both_ends():
    model = micro_model("transformer")
    cutting = HarnessModel(model, max_length=8, truncation="middle")
    cut = cutting.loglikelihood(requests(("head, a long middle, tail", "!")))
    assert cut == HarnessModel(model).loglikelihood(requests(("headtail", "!")))
    assert cutting.truncated == 1
    with pytest.raises(LongreachError, match="no room"):
        cutting.generate_until(requests(("a", {"max_gen_toks": 8})))


def test_diffusion_answers_do_not_depend_on_the_batch():
    model = micro_model("diffusion-hybrid")
    alone, batched = (HarnessModel(model, batch_size=size, samples=4) for size in (1, 8))
    scores = [alone.loglikelihood([request])[0][0] for request in requests(*PAIRS)]
    assert [s for s, _ in batched.loglikelihood(requests(*PAIRS))] == pytest.approx(
        scores, rel=1e-4
    )
    asked = requests(("One", {"max_gen_toks": 6}), ("Another one", {"max_gen_toks": 9}))
    assert alone.generate_until(asked) == batched.generate_until(asked)
    assert alone.loglikelihood_rolling(requests(("Start",))) == pytest.approx([scores[1]], rel=1e-4)


def task_file(folder, items, **keys):
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    files = {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder)}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / "local.yaml").write_text(yaml.safe_dump(task | keys))
    return folder / "local.yaml"


def test_a_local_task_file_runs_offline(cli, tmp_path):
    model = micro_model("transformer")
    model.save(tmp_path / "model")
    scores = HarnessModel(model).loglikelihood(requests(("Pick", " a"), ("Pick", " b")))
    best = int(scores[1] > scores[0])
    file = task_file(
        tmp_path,
        [{"label": label} for label in (best, best, best, 1 - best)],
        output_type="multiple_choice",
        doc_to_text="Pick",
        doc_to_choice=["a", "b"],
        doc_to_target="label",
        metric_list=[{"metric": "acc"}],
    )
    command = ["eval", tmp_path / "model", "--task", "harness", "--json", "--tasks"]
    figures = json.loads(cli(*command, file).out)
    assert figures["tasks"]["local"]["acc"] == figures["average"] == {"mean": 0.75, "stderr": 0.25}
    (tmp_path / "broken.yaml").write_text("task: [")
    for files in (tmp_path / "missing.yaml", tmp_path / "broken.yaml", f"{file},{file}"):
        assert cli(*command, files).code == 2
    assert "make their own text" in cli(*command, file, "--lengths", "1k").err


def test_a_task_file_with_code_generates_from_a_prompt_cut_in_the_middle(cli, both, tmp_path):
    model = both[1].model
    model.save(tmp_path / "model")
    reply = model.generate("headtail", max_tokens=4, temperature=0)
    file = task_file(
        tmp_path,
        [{"text": "head, a long middle, tail", "reply": reply}],
        output_type="generate_until",
        doc_to_target="reply",
        generation_kwargs={"until": [], "max_gen_toks": 4},
        metric_list=[{"metric": "exact_match"}],
    )
    (tmp_path / "prompts.py").write_text("def text(item): return item['text']")
    file.write_text(file.read_text() + "doc_to_text: !function prompts.text\n")
    command = ["eval", tmp_path / "model", "--task", "harness", "--tasks", file, "--json"]
    assert "needs --context" in cli(*command, "--truncation", "middle").err
    for side, right in (("middle", 1), ("left", 0)):
        figures = json.loads(cli(*command, "--context", 12, "--truncation", side).out)
        assert (figures["tasks"]["local"]["exact_match"]["mean"], figures["truncated"]) == (
            right,
            1,
        )
