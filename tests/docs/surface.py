"""The public surface as the code has it. docs/api.md describes it, and surface.yaml records it.

After adding to it, record it again with `python -m tests.docs.surface`.
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args
from unittest.mock import Mock

import yaml
from pydantic import BaseModel

from longreach.convert.config import NOT_FOR_CONVERSION
from longreach.evals.tasks import TASKS
from longreach.extend import FeedForwardSpec, MixerSpec
from longreach.interop.families import FAMILIES
from longreach.serve.server import build_app
from longreach.serve.worker import Metrics
from longreach.spec.presets.registry import PRESETS
from longreach.spec.presets.shape import Settings
from tests.docs.shell import command_line, leaves

LISTING = Path(__file__).with_name("surface.yaml")

# The names that may be imported from each module. None stands for all of its `__all__`.
IMPORTS = {
    "longreach": None,
    "longreach.ops": None,
    "longreach.extend": None,
    "longreach.hf": None,
    "longreach.testing": "check_contract",
    "longreach.spec": "default_learning_rate preset_names",
    "longreach.train": "Diverged Observer Result TrainConfig load_config train",
    "longreach.evals.harness": "HarnessModel",
}
# The public members of classes, those that are only ever returned included. None stands for all.
MEMBERS = {
    "longreach:Model": None,
    "longreach:ModelSpec": "parse replace depth mask_token_id parameter_count flops_per_token "
    "state_bytes",
    "longreach:Sampling": "parse replace",
    "longreach:State": "batch_size lengths nbytes layers fork select save",
    "longreach.engine:Engine": "submit step drain cancel busy max_context warm_up statistics",
    "longreach.engine:Completion": "text token_ids finish logprobs prompt_logprobs cached_tokens",
    "longreach.engine:Event": None,
    "longreach.engine:Logprob": None,
    "longreach.engine:Statistics": None,
    "longreach.evals.compare:Comparison": "table conclusions warnings as_json",
    "longreach.evals.perplexity:Perplexity": "bits_per_byte perplexity loss tokens as_json",
    "longreach.evals.statistics:Estimate": "mean stderr interval",
    "longreach.objectives:Likelihood": None,
    "longreach.text:Tokenizer": "encode encode_batch encode_prompt encode_chat decode eos_id "
    "stop_ids chat_stops defaults fingerprint",
    "longreach.train:Observer": None,
    "longreach.extend:MixerSpec": "check parameter_count flops_per_token storage describe",
    "longreach.extend:FeedForwardSpec": "check parameter_count flops_per_token describe",
    "longreach.extend:RecurrentSpec": "bidirectional directions",
    "longreach.extend:Layer": "forward roles",
    "longreach.extend:Context": "recur reverse attend positions wanted reports",
    "longreach.extend:Recurrence": "scan outputs block_states",
    "longreach.extend:LinearRecurrence": "block_decays",
    "longreach.extend:Sequences": "bounds cu_seqlens longest count locate spans",
    "longreach.extend:Site": "width index block_size norm_eps",
    "longreach.extend:Slot": None,
    "longreach.extend:Page": None,
}
# Classes that users construct, other than records, whose keys are listed.
CONSTRUCTED = ("Model", "HarnessModel", "LongreachConfig", "ShortConvolution")
# Arguments that only Longreach's own packages use.
INTERNAL = {
    "longreach.train.train": "batches",
    "ModelSpec.parse": "locate",
    "Sampling.parse": "locate",
    "Engine.submit": "text",
    "Engine.drain": "everything",
    "Tokenizer.encode_prompt": "limit",
}
RECORDS = {
    "architecture": "longreach:ModelSpec",
    "run config": "longreach.train:TrainConfig",
    "conversion config": "longreach.convert.config:ConvertConfig",
    "conversion to hybrid": "longreach.convert.layouts:Hybrid",
    "conversion to sambay": "longreach.convert.layouts:SambaY",
    "conversion to doge": "longreach.convert.layouts:Doge",
    "run result": "longreach.train:Result",
    "comparison plan": "longreach.evals.compare.plan:Plan",
    "sampling": "longreach:Sampling",
    "engine options": "longreach.engine.budget:Options",
    "completion request": "longreach.serve.protocol:CompletionBody",
    "chat request": "longreach.serve.protocol:ChatBody",
    "tokenize request": "longreach.serve.protocol:TokenizeBody",
    "detokenize request": "longreach.serve.protocol:DetokenizeBody",
}


def importable():
    return {
        module: import_module(module).__all__ if names is None else names.split()
        for module, names in IMPORTS.items()
    }


def surface():
    """Sections, their entries, and each entry's arguments, flags or keys."""
    return {"python": _python(), "commands": _commands(), "keys": _keys(), "server": _server()}


def _python():
    entries = {}
    for module, names in importable().items():
        entries[module] = sorted(names)
        for name in names:
            value = getattr(import_module(module), name)
            if inspect.isfunction(value) or name in CONSTRUCTED:
                entries[f"{module}.{name}"] = _arguments(value)
    for path, names in MEMBERS.items():
        kind = resolve_name(path)
        entries[kind.__name__] = members = _members(kind) if names is None else names.split()
        for name in members:
            member = None if name in _fields(kind) else getattr(kind, name)
            if inspect.isfunction(member) or inspect.ismethod(member):
                entries[f"{kind.__name__}.{name}"] = _arguments(member)
    for entry, internal in INTERNAL.items():
        kept = [item for item in entries[entry] if name_of(item) != internal]
        entries[entry] = kept[:-1] if kept[-1:] == ["*"] else kept
    return entries


def _arguments(function):
    """As in the signature, without types. A `*` precedes those that are given by keyword only."""
    items = []
    for one in inspect.signature(function).parameters.values():
        if one.kind == one.KEYWORD_ONLY and "*" not in items:
            items.append("*")
        if one.name != "self":
            items.append(str(one.replace(annotation=one.empty)))
    return items


def _members(kind):
    return [name for name in dict.fromkeys([*_fields(kind), *vars(kind)]) if name[0] != "_"]


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(inspect.get_annotations(kind))


def _commands():
    root = command_line()
    found = {"": root} | leaves(root)
    return {
        f"longreach {name}".strip(): [word for one in command.params for word in _spellings(one)]
        for name, command in found.items()
    }


def _spellings(parameter):
    if parameter.param_type_name == "argument":
        return [parameter.metavar or parameter.name.upper()]
    variables = [f"${parameter.envvar}"] if parameter.envvar else []
    return [*parameter.opts, *parameter.secondary_opts, *variables]


def _keys():
    entries = {name: _record_keys(resolve_name(path)) for name, path in RECORDS.items()}
    entries["conversion config"] = [
        key
        for key in entries["conversion config"]
        if not NOT_FOR_CONVERSION.keys() & {name_of(key), key.partition(".")[0]}
    ]
    entries["presets"], entries["checkpoint families"] = sorted(PRESETS), sorted(FAMILIES)
    entries["settings of every preset"] = shared = _record_keys(Settings)
    for name, preset in sorted(PRESETS.items()):
        if own := [key for key in _record_keys(preset.settings) if key not in shared]:
            entries[f"settings of {name}"] = own
    tables = {"mixer": MixerSpec.kinds, "ffn": FeedForwardSpec.kinds, "task": TASKS}
    for what, table in tables.items():
        for name, kind in sorted(table.items()):
            if kind.__module__.startswith("longreach."):  # Other tests register their own.
                entries[f"{what} {name}"] = _record_keys(kind)
    return entries


def _record_keys(kind, prefix=""):
    """Dotted keys, with their defaults where those are plain values."""
    keys = []
    for name, field in kind.model_fields.items():
        plain = isinstance(field.default, int | float | str)
        inner = [k for r in _records(field.annotation) for k in _record_keys(r, f"{prefix}{name}.")]
        keys += [f"{prefix}{name}={field.default}"] if plain else inner or [prefix + name]
    return list(dict.fromkeys(keys))


def _records(annotation):
    """The records in a field's type, but for a whole spec, which has an entry of its own."""
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return [] if annotation.__name__ == "ModelSpec" else [annotation]
    return [record for part in get_args(annotation) for record in _records(part)]


def _server():
    routes = sorted(build_app(Mock(), None).routes, key=lambda route: route.path)
    names = (metric.name for metric in Metrics(Mock()).registry.collect())
    return {
        "routes": [f"{verb} {r.path_format}" for r in routes for verb in r.methods - {"HEAD"}],
        "metrics": sorted(name for name in names if name.startswith("longreach_")),
    }


def name_of(item):
    return item.partition("=")[0]


if __name__ == "__main__":
    heading = (
        "# Written by `python -m tests.docs.surface`. Nothing here may be removed or renamed.\n"
    )
    listing = yaml.safe_dump(surface(), default_flow_style=None, sort_keys=False, width=90)
    LISTING.write_text(heading + listing, "utf-8")
