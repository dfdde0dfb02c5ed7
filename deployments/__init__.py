"""The Ray Serve application: the ingress, the workers and what lies between them."""
