"""Cuts a Transformers model into pipeline stages, with no code for any one model.

Every stage runs the model's own ``forward``. It replays what earlier stages did from a tape
(``tape.py``), computes its own layers, and leaves at the next stage's first layer (``forward.py``).
Before any weight is placed, a scratch copy shows which stage needs what, and that the result is exact (``survey.py``).
"""
