"""Finding the files of a model and reading facts from them, without loading it."""
