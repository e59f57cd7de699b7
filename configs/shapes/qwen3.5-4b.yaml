# The shape of Qwen/Qwen3.5-4B's text model, for `longreach bench decode`.
width: 2560
vocab_size: 248320
norm_eps: 1.0e-6
define:
  linear:
    mixer: {kind: gated-deltanet, heads: 32, key_heads: 16, key_dim: 128, value_dim: 128}
    ffn: {kind: mlp, hidden: 9216}
blocks:
  - repeat: 8
    blocks:
      - {use: linear, repeat: 3}
      - use: linear
        mixer:
          kind: attention
          heads: 16
          kv_heads: 4
          head_dim: 256
          qk_norm: true
          output_gate: true
          rope: {base: 10000000, fraction: 0.25}
