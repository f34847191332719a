"""What the ring needs to know of Transformers, PEFT, Accelerate and TRL: caches, generation, and a few patches."""
