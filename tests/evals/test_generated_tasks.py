import json
import re
from collections import Counter

import pytest
import tokenizers
import torch

from longreach.errors import LongreachError
from longreach.evals.solver import ModelSolver, TaskBatches, measure_accuracy, pooled
from longreach.evals.tasks import TASKS, Example, Haystack, Materials, task_named
from longreach.text import ByteTokenizer, SubwordTokenizer
from longreach.train.config import TokenBudget
from tests.models import micro_model, micro_spec

BYTES = Materials(ByteTokenizer())
PROSE = "Naïve readers skim. Do careful ones? " + "on and " * 80 + "They do!\n\nSo it goes."
VARIANTS = [(name, {}) for name in TASKS] + [
    ("needle", {"value_spelling": "uuid"}),
    ("needle", {"distractors": True}),
    ("needle", {"distractors": True, "key_spelling": "uuid", "value_spelling": "uuid"}),
    ("variable-tracking", {"chains": 3, "hops": 2}),
    ("phonebook", {"examples": 0}),
]


class Oracle:
    """Solves each task from its prompt alone, by reading it."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def complete(self, prompts, max_tokens):
        replies = (self.read(self.tokenizer.decode(prompt)) for prompt in prompts)
        return [self.tokenizer.decode(self.tokenizer.encode(r)[:max_tokens]) for r in replies]

    def read(self, text):
        body, _, question = text.rpartition("\n")
        if "passkey" in question:
            return re.search(r"The passkey is( \d+)", body)[1]
        if asked := re.search(r"for (.*?)\?", question):
            keys = asked[1].split(" and ")
            return "".join(v for key in keys for v in re.findall(rf"for {key} is( \S+)", body))
        if asked := re.search(r"equal (\d+)", question):
            equal = [asked[1]]
            for name, source in re.findall(r"Let (\w+) = (\w+)", body):
                equal += [name] * (source in equal)
            return " ".join(equal[1:])
        (number,) = re.findall(rf"^{question}( \d+)$", body, re.MULTILINE)
        return number + "\nmore"

    def predicts(self, examples):
        def recalled(ids, at):
            return ids[ids.index(ids[at - 1], 0, at - 1) + 1]

        return [[recalled(e.ids, at) == e.ids[at] for at in e.scored] for e in examples]


@pytest.fixture(scope="module")
def subwords():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    level = tokenizers.pre_tokenizers.ByteLevel
    backend.pre_tokenizer, backend.decoder = level(False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=level.alphabet())
    backend.train_from_iterator([PROSE, " The passkey is 123. A code for"], trainer)
    return Materials(SubwordTokenizer(backend, None), Haystack.of_text([PROSE]))


@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_an_oracle_is_always_right(name, settings, subwords):
    task = task_named(name, settings)
    for materials in (BYTES, subwords):
        oracle = Oracle(materials.tokenizer)
        cells = measure_accuracy(oracle, task, materials, [500, 2048], samples=10)
        assert [cell.marks for cell in cells] == [[1.0] * 10] * 2


@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_examples_nearly_fill_their_length_and_end_with_a_right_answer(name, settings, subwords):
    task = task_named(name, settings)
    for materials, length in [(BYTES, 16384), (BYTES, 513), (subwords, 1000)]:
        example = task.example(materials, length, "any")
        assert length - (100 if materials is BYTES else 210) < len(example.ids) <= length
        if example.expected:
            answer = materials.tokenizer.decode(example.ids[example.answer_at :])
            assert task.mark(answer, example.expected) == 1


def test_a_tokenizer_that_marks_the_start_of_a_text_still_gets_its_length():
    class Marking(ByteTokenizer):
        def encode(self, text):
            return [32, 32, *super().encode(text)]

    assert 3970 < len(task_named("passkey").example(Materials(Marking()), 4000, 0).ids) <= 4000


@pytest.mark.parametrize("name", TASKS)
def test_an_untrained_model_is_at_chance(name):
    solver = ModelSolver(micro_model("transformer"))
    samples = 40 if name == "mqar" else 2
    cells = measure_accuracy(solver, task_named(name), BYTES, [420], samples=samples)
    assert pooled(cells).mean < 0.02


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_answers_do_not_depend_on_the_batch_size(objective):
    model = micro_model("sambay", objective=objective)
    # With few ids some guesses are right, and a difference would show.
    small = micro_model("sambay", objective=objective, vocab_size=9, tie_embeddings=False)
    examples = [
        Example(torch.randint(8, (24 + n,)).tolist(), range(9, 24, 2), 9) for n in range(12)
    ]
    hits = ModelSolver(small, 1).predicts(examples)
    assert hits == ModelSolver(small, 5).predicts(examples)
    assert 0 < sum(map(sum, hits)) < 96
    prompts = [task_named("passkey").example(BYTES, n, n).ids for n in (70, 90, 130)]
    assert ModelSolver(model, 1).complete(prompts, 6) == ModelSolver(model, 8).complete(prompts, 6)


@pytest.mark.parametrize("depth", [0, 0.25, 0.5, 1])
def test_the_fact_lies_at_its_depth(depth):
    text = bytes(task_named("passkey").example(BYTES, 8000, 0, depth).ids).decode()
    assert text.index("The passkey is") / len(text) == pytest.approx(depth, abs=0.01)


def test_wrong_and_partial_replies_lose_marks():
    assert task_named("multi-value").mark("ab12, then 34", ["AB12", "34", "56", "78"]) == 0.5
    phonebook = task_named("phonebook")
    assert [phonebook.mark(r, ["61"]) for r in (" 61\nx", " 611", "x\n61", "")] == [1, 0, 0, 0]


def test_recall_asks_each_key_once_and_favours_short_gaps():
    task, slots = task_named("mqar", {"pairs": 4}), Counter()
    for key in range(300):
        example = task.example(BYTES, 128, key)
        assert sorted(example.ids[at - 1] for at in example.scored) == sorted(example.ids[:8:2])
        assert max(example.ids[:8:2]) < 128 <= min(example.ids[1:8:2])
        slots.update(example.scored)
    assert slots[9] > 2 * slots[19] > 2 * slots[127]


def test_recall_never_repeats_a_key_or_a_value_among_few():
    task = task_named("mqar", {"pairs": 3, "vocab_size": 10})
    pairs = [example.ids[:6] for example in task.several(BYTES, 12, 0, 400)]
    assert all(len(set(ids)) == 6 for ids in pairs)
    assert len({tuple(ids[::2]) for ids in pairs}) == 4 * 3 * 2


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_training_rows_score_the_answer_and_follow_from_their_numbers(objective):
    spec = micro_spec("transformer", objective=objective)
    batches = TaskBatches(task_named("passkey"), BYTES, spec, TokenBudget(9, 4, 160), 1, 100)
    batch = batches(range(4, 10))
    assert batch.documents[2].equal(batches(range(6, 7)).documents[0])
    for document, scored in zip(batch.documents, batch.scored, strict=True):
        text = BYTES.tokenizer.decode(document.tolist())
        assert BYTES.tokenizer.decode(document[scored].tolist()) == text[-7:]
        assert text.count(text[-7:]) == 2
        assert (scored.nonzero().max() + 1) % spec.block_size == 0


@pytest.mark.parametrize(
    ("curriculum", "lengths"),
    [([16, 16, 64], [16, 16, 16, 16, 64, 64]), ([16, [32, 64]], [16, 16, 16, 64, 32, 64])],
)
def test_a_curriculum_fills_each_step_with_distinct_examples_of_its_stage(curriculum, lengths):
    budget, spec = TokenBudget(steps=6, rows=2, length=64), micro_spec("transformer")
    batches = TaskBatches(task_named("mqar"), BYTES, spec, budget, 0, curriculum=curriculum)
    for step, length in enumerate(lengths):
        batch = batches(range(2 * step, 2 * step + 2))
        assert [len(ids) - 1 for ids in batch.documents] == [length] * (128 // length)
        assert len({tuple(ids.tolist()) for ids in batch.documents}) == 128 // length
        assert sum(int(flags.sum()) for flags in batch.scored) == 128 // 16


@pytest.mark.parametrize(
    ("name", "settings", "length", "depths", "message"),
    [
        ("passkey", {}, 20, [], "too short for passkey"),
        ("passkey", {}, 200, [50], "between 0"),
        ("mqar", {"pairs": 20}, 64, [], "at least 80"),
        ("mqar", {}, 64, [0.5], "no depth"),
        ("passkey", {"digits": 5000}, 9000, [], "digits: input should be less"),
        ("needle", {"asked": 2}, 500, [], "2 of 1 keys"),
        ("needle", {"key": 2}, 500, [], "did you mean 'keys'"),
    ],
)
def test_impossible_tasks_are_refused(name, settings, length, depths, message):
    with pytest.raises(LongreachError, match=message):
        measure_accuracy(None, task_named(name, settings), BYTES, [length], depths, samples=1)


def test_a_task_is_written_as_a_training_set(cli, tmp_path):
    out = tmp_path / "book.jsonl"
    arguments = ["examples", "phonebook", "--out", out, "--samples", 3, "--lengths", "300,1k"]
    assert cli(*arguments).code == 0
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert [len(record["text"]) > 300 for record in records] == [False, True, False]
    assert all(record["text"].count(record["answer"]) == 2 for record in records)
    assert "already exists" in cli(*arguments).err


def test_a_haystack_is_read_in_the_named_encoding(cli, tmp_path):
    (tmp_path / "hay.txt").write_text("Un café.", encoding="cp1252")
    options = ["--data", tmp_path / "hay.txt", "--encoding", "cp1252", "--samples", 1]
    assert cli("examples", "passkey", "--out", tmp_path / "a.jsonl", *options).code == 0
    assert "Un café. Un café." in json.loads((tmp_path / "a.jsonl").read_text())["text"]
