# Which architecture has the lowest held-out loss at 25M parameters, on subwords?
#   longreach prepare gcide.txt --tokenizer bpe:8192 --encoding cp1252 --max-tokens 6m --out gcide
#   longreach compare configs/findings/subword.yaml --data gcide --out findings/subword --jobs 3
title: Held-out loss at 25M parameters
sizes: [small]
learning_rates: [0.0007, 0.0018, 0.0045]
widen: 2
train:
  steps: 300
  batch: {rows: 32, length: 512}
  validation: {every: 100, tokens: 131072, final_tokens: 131072}
  checkpoint: {keep: 1}
arms: [transformer, mamba2, gated-deltanet, sambay, cheems]
