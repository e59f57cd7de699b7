# Which architecture has the lowest held-out loss on English, at a million parameters?
#   longreach compare configs/findings/text.yaml --data gcide.txt --out findings/text --jobs 7
title: Held-out loss on English text
sizes: [tiny]
train:
  steps: 400
  batch: {rows: 32, length: 256}
  data: {max_tokens: 12000000, encoding: cp1252}
  optimizer: {learning_rate: 0.0125}
  validation: {every: 100, tokens: 65536, final_tokens: 262144}
  checkpoint: {keep: 1}
arms:
  transformer:
  mamba2:
  jamba:
  cheems:
  cheems with convolution: {arch: cheems, model: {position: conv}}
  sambay:
  samba-yoco:
