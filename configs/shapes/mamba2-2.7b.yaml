# The shape of state-spaces/mamba2-2.7b, for `longreach bench decode`.
width: 2560
vocab_size: 50288
blocks:
  - {repeat: 64, mixer: {kind: mamba2, heads: 80, head_dim: 64, state: 128}}
