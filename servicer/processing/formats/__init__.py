"""How each family of models writes thoughts, text and calls. `families.py` has the entries."""
