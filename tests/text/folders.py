"""Small tokenizers of the usual kinds, in folders as transformers would leave them."""

import json
from functools import partial

import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

PROSE = "to be or not to be, that is the question: the sky is blue, walking the walk"
SPECIALS = ["<s>", "</s>", "<|start|>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n"
    "  {% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}\n"
    "<|start|>{{ m.role }}\n{% generation %}{{ m.content | trim }}{% endgeneration %}<|end|>\n"
    "{% endfor %}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=280, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["to be or not to be, that is the question"], trainer)
    return backend


def _sentencepiece(prepend):
    """Llama's two layouts: a normaliser that prepends `▁`, or a Metaspace pre-tokenizer."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=80, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    pieces = [*SPECIALS, *(f"<0x{i:02X}>" for i in range(256)), *learnt["vocab"], "▁▁"]
    merges = [*map(tuple, learnt["merges"]), ("▁", "▁")]
    backend = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.add_special_tokens(SPECIALS)
    if prepend:
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(spaces)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend


KINDS = {
    "byte-level": _byte_level,
    "sentencepiece": partial(_sentencepiece, prepend=False),
    "prepend": partial(_sentencepiece, prepend=True),
}


def tokenizer_folder(folder, kind="byte-level", generation=None, **settings):
    folder.mkdir(exist_ok=True)
    KINDS[kind]().save(str(folder / "tokenizer.json"))
    usual = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    usual |= {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def llama_folder(folder, kind, **settings):
    """A random Llama beside a tokenizer. It writes only whole characters."""
    backend = Tokenizer.from_file(
        str(tokenizer_folder(folder, kind, **settings) / "tokenizer.json")
    )
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    llama = transformers.LlamaForCausalLM(config)
    texts = backend.decode_batch([[token] for token in range(config.vocab_size)])
    llama.lm_head.weight.data[[not text or not text.isascii() for text in texts]] = 0
    llama.save_pretrained(folder)
    return folder
