"""Tries a running fleet's models as a client would."""
