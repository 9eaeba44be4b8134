# A short supervised start on the sample's ground truths, to lay over base.yaml. `make release` runs it.
train:
  steps: 6
  test_freq: 0

run:
  experiment: sft
