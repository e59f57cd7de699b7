# Needs --plugin examples/gated_average.py --plugin examples/output_gate.py
blocks:
  - {mixer: gated-average, ffn: mlp}
  - {mixer: {kind: output-gate, window: 64}, ffn: mlp}
  - {mixer: gated-average, ffn: mlp}
  - {mixer: output-gate, ffn: mlp}
