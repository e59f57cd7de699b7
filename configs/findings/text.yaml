# Which architecture has the lowest held-out loss on English, at a million parameters?
#   longreach compare configs/findings/text.yaml --data gcide.txt --out findings/text --jobs 14
title: Held-out loss on English text
sizes: [tiny]
train:
  steps: 400
  batch: {rows: 32, length: 256}
  data: {max_tokens: 12000000}
  optimizer: {learning_rate: 0.005}
  validation: {every: 50, tokens: 65536, final_tokens: 524288}
  checkpoint: {minutes: 1, keep: 1}
arms:
  transformer:
  mamba2:
  jamba:
  cheems:
  cheems with convolution: {arch: cheems, model: {position: conv}}
  sambay:
  samba-yoco:
