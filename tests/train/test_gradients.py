import copy

import pytest
import torch
from torch.nn import functional as F

from longreach import LongreachError
from longreach.data import prepare
from longreach.data.packing import ShuffledRows, whole
from longreach.objectives import Batch, NextToken, objective_for
from longreach.testing import random_model
from longreach.text import ByteTokenizer
from longreach.train.config import Optimizer, System
from longreach.train.learner import Learner
from longreach.train.sources import corpus_batches
from tests.models import micro_spec
from tests.train.runs import hybrid


def gradients(network, batches, **system):
    network = copy.deepcopy(network)
    learner = Learner(network, objective_for(network.spec), Optimizer(), System(**system))
    loss = learner.accumulate(batches)["loss"]
    return loss, {name: weight.grad for name, weight in network.named_parameters()}


def documents(*lengths):
    return [torch.randint(256, (length,)) for length in lengths]


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_micro_batches_of_3_and_61_targets_give_the_one_batch_gradient(objective):
    network = random_model(hybrid(objective)).network
    overlap = objective_for(network.spec).overlap
    short, long = documents(3 + overlap, 61 + overlap)
    split = gradients(network, [Batch([short], [1]), None, Batch([long], [2])])
    torch.testing.assert_close(split, gradients(network, [Batch([short, long], [1, 2])]))


def test_a_packed_row_gives_the_gradient_of_its_documents_alone(text, tmp_path):
    corpus = prepare(text, tmp_path / "corpus", ByteTokenizer())
    rows = ShuffledRows(whole(corpus), 64, seed=0)
    batch = corpus_batches(lambda n: (corpus, rows(n)), ByteTokenizer(), NextToken(), seed=0)(
        range(2)
    )
    assert len(batch.documents) > 4
    model = random_model(hybrid())
    found = gradients(model.network, [batch])

    model.double()
    alone = (
        F.cross_entropy(model(d[None, :-1])[0], d[1:], reduction="sum") for d in batch.documents
    )
    loss = sum(alone) / 128
    loss.backward()
    expected = loss, {name: weight.grad for name, weight in model.network.named_parameters()}
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_a_document_begins_with_the_tokenizers_prefix_which_is_not_scored(tmp_path, objective):
    (tmp_path / "a.jsonl").write_text('"abc"\n"de"\n')
    tokenizer = ByteTokenizer()
    corpus = prepare(tmp_path / "a.jsonl", tmp_path / "corpus", tokenizer)
    tokenizer.prefix_ids = (1,)
    loss = objective_for(hybrid(objective))
    batch = corpus_batches(lambda n: (corpus, [(1, 4), (4, 7)]), tokenizer, loss, 0)(range(1))
    lead = [ord("a")] * loss.overlap
    assert [d.tolist() for d in batch.documents] == [[*lead, *b"bc", 256], [1, *b"de", 256]]
    assert loss.target_count(batch) == 6


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_recomputation_runs_each_block_again_for_the_same_gradient(objective):
    network = random_model(micro_spec("sambay-2", objective=objective)).network
    batches = [Batch(documents(9, 20), [1, 2])]
    expected, calls = gradients(network, batches), []
    for block in network.blocks:
        block.mixer.register_forward_pre_hook(lambda layer, arguments: calls.append(layer))
    torch.testing.assert_close(gradients(network, batches, recompute=True), expected)
    assert calls[len(network.blocks) :] == calls[: len(network.blocks)][::-1]


def test_steps_equal_those_of_plain_adamw_with_clipping():
    model = random_model(hybrid())
    settings = Optimizer(learning_rate=1e-2, clip=0.1, eps=1e-4)
    learner = Learner(copy.deepcopy(model.network), NextToken(), settings, System())
    plain = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), eps=1e-4, weight_decay=0.1)
    for factor in (0.5, 1.0, 0.25):
        ids = torch.randint(256, (2, 9))
        figures = learner.step([Batch([row], [0]) for row in ids], factor)
        plain.zero_grad()
        F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        plain.param_groups[0]["lr"] = 1e-2 * factor
        plain.step()
        torch.testing.assert_close(figures["gradient_norm"], norm)
    torch.testing.assert_close(learner.network.state_dict(), model.network.state_dict())


def test_reports_named_as_losses_join_the_loss_and_others_do_not():
    network = random_model(hybrid()).network
    batches = [Batch(documents(4), [0]), Batch(documents(12), [0])]
    loss, expected = gradients(network, batches)

    def report(layer, arguments):
        square = layer.out_proj.weight.square().sum()
        arguments[1].reports.update(size_loss=square, size=3 * square)

    layer = network.blocks[1].mixer
    layer.register_forward_pre_hook(report)
    figures = Learner(network, NextToken(), Optimizer(), System()).accumulate(batches)
    weight = layer.out_proj.weight
    square = weight.square().sum()
    torch.testing.assert_close(figures, {"loss": loss, "size_loss": square, "size": 3 * square})
    torch.testing.assert_close(weight.grad, expected["blocks.1.mixer.out_proj.weight"] + 2 * weight)


def test_a_buffer_that_filling_would_leave_uninitialised_is_refused():
    network = random_model(hybrid()).network.to("meta")
    network.blocks[1].mixer.register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(LongreachError, match=r"blocks\.1\.mixer\.table must be persistent"):
        Learner(network, NextToken(), Optimizer(), System())


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_blocks_match_and_never_recompile_for_other_documents(recompute):
    torch._dynamo.reset()
    network = random_model(hybrid()).network
    system = System(compile=True, recompute=recompute)
    learner = Learner(copy.deepcopy(network).cuda(), NextToken(), Optimizer(), system, length=128)

    def packed(*lengths):
        return [Batch(documents(*(length + 1 for length in lengths)), [0] * len(lengths))]

    learner.accumulate(packed(128, 100, 28))
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in [(1, 2, 63, 65, 125), (40,) * 6 + (16,), (128, 127, 1), (7,) * 36 + (4,)]:
            batches = packed(*lengths)
            loss = learner.accumulate(batches)["loss"]
    found = loss, {name: weight.grad for name, weight in learner.network.named_parameters()}
    torch.testing.assert_close(
        found, gradients(network, batches), rtol=2e-2, atol=1e-3, check_device=False
    )
