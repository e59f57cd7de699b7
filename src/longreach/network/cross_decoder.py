"""The cross-decoder, and why a decoder-hybrid-decoder reads a prompt in linear time.

A step has T tokens and wants the logits of R of them. In a prefill R is 1, or 0 for a chunk that
is not the prompt's last. Let block c be the last that caches anything:

    blocks before c    the self-decoder     all T rows
    block c            the full attention   keys and values for T rows; all else for R rows
    blocks after c     the cross-decoder    R rows

A mixer that caches nothing reads only its own token's row and what earlier blocks export: a memory
(`layers.gated_memory`), or keys and values (`layers.cross_attention`). So from block c's output on,
an unwanted row affects no other and can be dropped. If the self-decoder has only scans and windows,
no layer is left that costs T × T.

The rule needs no knowledge of the architecture. In a transformer, c is simply the top block.
"""

from longreach.spec.model import ModelSpec


def first_narrowed_block(spec: ModelSpec) -> int:
    """The index of the first block that puts out only the wanted rows."""
    return max((index for index, held in enumerate(spec.storage()) if held), default=0)
