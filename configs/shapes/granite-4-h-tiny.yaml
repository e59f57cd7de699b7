# The shape of ibm-granite/granite-4.0-h-tiny, for `longreach bench decode`.
width: 1536
vocab_size: 100352
embedding_multiplier: 12
residual_multiplier: 0.22
logit_multiplier: 0.16666666666666666
define:
  mamba:
    mixer: {kind: mamba2, heads: 48, head_dim: 64, state: 128}
    ffn:
      {kind: routed, experts: 64, top_k: 6, hidden: 512, normalize: true, shared: 1024, shared_gate: false}
  attention:
    use: mamba
    mixer: {kind: attention, heads: 12, kv_heads: 4, head_dim: 128, scale: 0.0078125, rope: false}
blocks:
  - repeat: 4
    blocks: [{repeat: 5, use: mamba}, attention, {repeat: 4, use: mamba}]
