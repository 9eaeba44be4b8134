# One pass over the training rows, which teaches the reply's form. Lay it over settings.yaml.
model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct

train:
  steps: 20
  lr: 5e-4
  warmup_steps: 4
  test_freq: 0

run:
  experiment: sft
