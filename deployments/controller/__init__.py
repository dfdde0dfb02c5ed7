"""The controller, which decides what runs where."""
