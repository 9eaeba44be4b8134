# A short supervised start on traces of zoom calls, to lay over base.yaml and probe.yaml.
data:
  train: data/probe-traces/manifest.json

train:
  steps: 40
  prompts_per_step: 4
  lr: 5e-5
  schedule: linear
  save_freq: 40
  test_freq: 0

run:
  experiment: probe-sft
