rollout:
  max_turns: 6
  max_new_tokens: 128  # room for a call
eval:
  max_new_tokens: 128
tools:
  use: zoom
reward:
  function: examples/deepeyes/deepeyes.py:reward
  routes: {}  # every source goes to the function
