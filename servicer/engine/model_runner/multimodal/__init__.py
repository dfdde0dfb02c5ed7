"""Puts images into the passes of a language model. Only a tower needs the extra."""
