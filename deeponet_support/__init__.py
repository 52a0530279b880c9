"""What any training program needs: flags, checks, files, messages, yardsticks and figures.

Nothing here imports deeponet_attention.py. Its records (a config, problem, model, state, task or
data) and its functions arrive as arguments, annotated as `Any` and `Callable`.
"""
