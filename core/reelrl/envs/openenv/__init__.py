"""Train against an OpenEnv server (`env`), or serve a data set as one (`serving`). Nothing here imports torch."""
