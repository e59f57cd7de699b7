# The shape of state-spaces/mamba-2.8b, for `longreach bench decode`.
width: 2560
vocab_size: 50288
blocks:
  - {repeat: 64, mixer: {kind: mamba, inner: 5120, rank: 160}}
