"""Small tokenizers of the two usual kinds, in folders as transformers would leave them."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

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


def _sentencepiece():
    pieces = [*SPECIALS, *(f"<0x{i:02X}>" for i in range(256)), *"▁tobe", "▁t", "▁to", "▁b", "▁be"]
    merges = [("▁", "t"), ("▁t", "o"), ("▁", "b"), ("▁b", "e")]
    backend = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.add_special_tokens(SPECIALS)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend


KINDS = {"byte-level": _byte_level, "sentencepiece": _sentencepiece}


def tokenizer_folder(folder, kind="byte-level", generation=None, **settings):
    folder.mkdir(exist_ok=True)
    KINDS[kind]().save(str(folder / "tokenizer.json"))
    usual = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    usual |= {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
