# The visual probe, to lay over base.yaml: questions that need the zoom tool. docs/environments.md has the commands.
data:
  train: data/probe/manifest.json
  val: data/probe/manifest.json
  weights: {}

tools:
  use: zoom
  format: grounding
  unit: fraction
  describe: false  # a small model learns the call from the traces, and not from a description

rollout:
  max_turns: 2
  max_new_tokens: 56
  samples: 8

eval:
  max_new_tokens: 56

train:
  steps: 2
  prompts_per_step: 4
  lr: 5e-6

run:
  experiment: probe
