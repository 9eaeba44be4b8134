# Two passes over the training rows, to lay over settings.yaml.
model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct

train:
  steps: 40
  lr: 5e-4
  warmup_steps: 4
  schedule: constant
  test_freq: 0

run:
  experiment: sft
