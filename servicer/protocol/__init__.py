"""The types, errors and limits that all layers share."""
