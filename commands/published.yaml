# The method's published settings, for a full-size run: bash commands/3_signed_ema_b50.sh commands/published.yaml
compress:
  gradients:
    factor_dtype: float32
    error_decay: 1.0
  activations:
    tokens: all
    pp_size: 8
    rank: null  # 5% of the hidden size
  anchor:
    cadence: 20
    delay: 20
    rank: null  # dense
  merger:
    cadence: 20
