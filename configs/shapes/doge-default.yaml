# The shape of transformers' default DogeConfig, for `longreach bench train`.
width: 1024
vocab_size: 32768
norm_eps: 1.0e-6
learned_residual: true
tie_embeddings: false
blocks:
  - repeat: 32
    mixer:
      {kind: dynamic-mask, heads: 8, kv_heads: 8, head_dim: 128, gate: additive, keep_window: 2048, qk_norm: true}
    ffn: {kind: mlp, hidden: 2048}
