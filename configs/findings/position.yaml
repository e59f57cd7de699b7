# Does Cheems's SSD learn more with RoPE than with a convolution?
#   longreach compare configs/findings/position.yaml --data gcide.txt --out findings/position --jobs 6
title: RoPE against a convolution in Cheems
sizes: [tiny]
train:
  steps: 400
  batch: {rows: 32, length: 256}
  data: {max_tokens: 12000000, encoding: cp1252}
  optimizer: {learning_rate: 0.0125}
  validation: {every: 100, tokens: 65536, final_tokens: 262144}
  checkpoint: {keep: 1}
arms:
  cheems:
  cheems with convolution: {arch: cheems, model: {position: conv}}
