# Do gated memory units keep retrieval as good as cross-attention does?
#   longreach compare configs/findings/phonebook.yaml --out findings/phonebook --jobs 12
title: Phonebook
sizes: [tiny]
task: {name: phonebook, settings: {digits: 6}, shortest: 112, lengths: [192, 384, 768], samples: 128}
train:
  steps: 1500
  batch: {rows: 64, length: 192}
  model: {window: 32}
  optimizer: {learning_rate: 0.001}
  schedule: {warmup: 0.05, decay: 0.3}
  checkpoint: {minutes: 1, keep: 1}
arms:
  sambay:
  samba-yoco:
  swa-yoco:
  mambay:
