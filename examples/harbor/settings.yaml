# GRPO on the sample tasks, with Harbor's terminus-2 agent in bubblewrap, sized for two CPU cores.
model:
  path: runs/harbor/start  # the export of the SFT run
  trainable: text_model\.layers\.2\d\.self_attn  # the attention of the last 10 of 30 blocks

data:
  train: examples/harbor/tasks
  val: examples/harbor/tasks
  image:
    max_pixels: 65536  # 256 x 256: 16 tokens

harbor:
  agent_kwargs:
    enable_summarize: false

rollout:
  samples: 4
  max_turns: 2  # the commands, and then the confirmation that terminus-2 asks for
  max_new_tokens: 64
  repeatable: true  # all trials then decode in one batch

objective:
  loss: gspo

train:
  steps: 4
  prompts_per_step: 4
  lr: 5e-5
  save_freq: 2
  test_freq: 4

run:
  project: harbor
  experiment: rl
