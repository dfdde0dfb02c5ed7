"""The smoke tests of `mlx-fleet check`, which call a running fleet's models as a client would."""
