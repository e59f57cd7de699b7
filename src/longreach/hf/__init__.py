"""Longreach's models inside transformers. Importing this registers them with its Auto classes."""

try:
    from transformers import AutoConfig, AutoModelForCausalLM
except ModuleNotFoundError as error:
    raise ImportError("longreach.hf needs transformers: pip install 'longreach[hf]'") from error

from longreach.hf.config import LongreachConfig
from longreach.hf.model import LongreachForCausalLM

__all__ = ["LongreachConfig", "LongreachForCausalLM"]

AutoConfig.register(LongreachConfig.model_type, LongreachConfig, exist_ok=True)
AutoModelForCausalLM.register(LongreachConfig, LongreachForCausalLM, exist_ok=True)
