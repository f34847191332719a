"""ZeRO-3's sharded parameters, as both gathers and pipelines need them."""
