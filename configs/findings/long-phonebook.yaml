# Which decoder-hybrid-decoder looks a number up best, among about 40 to 340 entries?
#   longreach compare configs/findings/long-phonebook.yaml --out findings/long-phonebook --jobs 12
# The first half of training has the books of phonebook.yaml, which then grow to 80 entries.
title: Phonebook with up to 340 entries
sizes: [tiny]
task:
  name: phonebook
  settings: {digits: 6}
  shortest: 112
  curriculum: [192, 192, 192, 384, 768, 1536]
  lengths: [768, 1536, 3072, 6144]
  samples: 256
train:
  steps: 2400
  batch: {rows: 8, length: 1536}
  model: {window: 32}
  optimizer: {learning_rate: 0.001}
  schedule: {warmup: 0.025, decay: 0.3}
  checkpoint: {keep: 1}
arms: [sambay, samba-yoco, mambay, gdny]
