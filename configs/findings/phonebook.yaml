# Which decoder-hybrid-decoder looks a number up best, among about 40 to 340 entries?
#   longreach compare configs/findings/phonebook.yaml --out findings/phonebook --jobs 12
# The books have up to 7 entries until the models have learnt to copy, and then grow to 80.
title: Phonebook with up to 340 entries
sizes: [tiny]
task:
  name: phonebook
  settings: {digits: 6}
  shortest: 112
  curriculum: [192, 192, 192, 192, 192, [384, 768], [768, 1536]]
  lengths: [768, 1536, 3072, 6144]
  samples: 256
train:
  steps: 1820
  batch: {rows: 8, length: 1536}
  model: {window: 32}
  optimizer: {kind: muon, learning_rate: 0.002}
  schedule: {warmup: 0.03, decay: 0.3}
  checkpoint: {keep: 1}
arms: [sambay, samba-yoco, mambay, gdny]
