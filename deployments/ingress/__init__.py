"""The parts of an ingress that need no Ray: its ports, its keys and its link to a successor."""
