# How far past the training length does each diffusion backbone find a passkey?
#   longreach compare configs/findings/passkey.yaml --out findings/passkey --jobs 9
title: Passkey at 1 to 16 times the training length
sizes: [tiny]
task:
  name: passkey
  shortest: 72
  lengths: [128, 256, 512, 1024, 2048]
  depths: [0, 0.25, 0.5, 0.75, 1]
  samples: 20
train:
  steps: 1500
  batch: {rows: 64, length: 128}
  model: {block_size: 8}
  diffusion: {mask_rates: [0.5, 1]}
  optimizer: {learning_rate: 0.0004}
  schedule: {warmup: 0.05, decay: 0.3}
  checkpoint: {keep: 1}
arms:
  diffusion-attention:
  diffusion-hybrid:
  diffusion-mamba:
