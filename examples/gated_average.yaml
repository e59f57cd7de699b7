# Needs --plugin examples/gated_average.py, which defines the first mixer.
blocks:
  - repeat: 2
    blocks:
      - {mixer: gated-average, ffn: mlp}
      - {mixer: {kind: attention, window: 64, rope: true}, ffn: mlp}
