"""The ring schedule for Transformers models: the script calls the model as under ZeRO-3, and the layers stay put.

Each rank runs the model's own ``forward`` on its own batch. A call of a layer goes to the layer's *owner* as a request,
and the result comes back (``calls.py``, ``serving.py``). Everything else is *outer*, and lies on every rank.
"""
