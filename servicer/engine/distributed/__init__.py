"""Pipeline parallelism: a model split by layers. Rank 0 drives each step on the other ranks."""
