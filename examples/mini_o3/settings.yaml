rollout:
  max_turns: 6
  max_new_tokens: 128  # room for a call
eval:
  max_turns: 12
  max_new_tokens: 128
tools:
  use: zoom
objective:
  advantage: examples/mini_o3/mini_o3.py:advantage
