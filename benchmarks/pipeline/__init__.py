"""The pipeline suites, and the models and contenders that they share."""
