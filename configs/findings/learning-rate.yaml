# Does the best learning rate stay put as a transformer grows deeper and wider together?
#   longreach compare configs/findings/learning-rate.yaml --data gcide.txt \
#       --out findings/learning-rate --jobs 14
title: The best learning rate across depths
learning_rates: [0.0005, 0.0015, 0.005, 0.015, 0.05]
widen: 0
search_seeds: 3
seeds: 1
train:
  arch: transformer
  steps: 150
  batch: {rows: 32, length: 128}
  data: {max_tokens: 4000000, encoding: cp1252}
  validation: {every: 150, final_tokens: 65536}
  checkpoint: {keep: 1}
arms:
  sp, depth 2: {depth: 2, model: {width: 64, parameterization: sp}}
  sp, depth 4: {depth: 4, model: {width: 128, parameterization: sp}}
  sp, depth 8: {depth: 8, model: {width: 256, parameterization: sp}}
  mup++, depth 2:
    depth: 2
    model: {width: 64, parameterization: &mup {kind: mup++, base_width: 64, base_depth: 2}}
  mup++, depth 4: {depth: 4, model: {width: 128, parameterization: *mup}}
  mup++, depth 8: {depth: 8, model: {width: 256, parameterization: *mup}}
