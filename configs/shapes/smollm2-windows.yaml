# The shape of SmolLM2-135M with windows and sinks, for `longreach bench decode`.
width: 576
vocab_size: 49152
blocks:
  - repeat: 30
    mixer: {kind: attention, heads: 9, kv_heads: 3, head_dim: 64, rope: {base: 100000}, window: 128, sinks: 4}
    ffn: {kind: mlp, hidden: 1536}
