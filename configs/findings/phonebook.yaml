# Do gated memory units keep retrieval as good as cross-attention does?
#   longreach compare configs/findings/phonebook.yaml --out findings/phonebook --jobs 6
title: Phonebook
sizes: [tiny]
task: {name: phonebook, settings: {digits: 6}, shortest: 112, lengths: [192, 384, 768], samples: 128}
train:
  steps: 1200
  batch: {rows: 64, length: 192}
  model: {window: 32}
  optimizer: {learning_rate: 0.001}
  schedule: {warmup: 0.05, decay: 0.3}
  checkpoint: {keep: 1}
arms:
  sambay:
  samba-yoco:
  swa-yoco:
  mambay:
