import pytest

from longreach import Model
from longreach.spec import MLP, Attention, BlockSpec, ModelSpec, Rope
from longreach.testing import random_model
from longreach.text import ByteTokenizer
from longreach.text.template import ChatTemplate

_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="session")
def make_teacher(tmp_path_factory):
    """Saves a transformer with perturbed weights and a chat template, and returns its folder."""

    def make(depth=6, tie_embeddings=True, **fields):
        fields = {"heads": 4, "kv_heads": 2, "head_dim": 8, "rope": Rope()} | fields
        block = BlockSpec(mixer=Attention(**fields), ffn=MLP(hidden=32))
        spec = ModelSpec(
            vocab_size=257, width=32, blocks=[block] * depth, tie_embeddings=tie_embeddings
        )
        tokenizer = ByteTokenizer()
        tokenizer.template = ChatTemplate(_TEMPLATE)
        folder = tmp_path_factory.mktemp("teacher")
        model = Model(random_model(spec).network.float(), tokenizer)
        model.stated_context = 48
        model.save(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def teacher(make_teacher):
    return make_teacher()
