"""From a `TrainConfig` to a finished run."""
