"""Everything that needs no Ray: the engine, the request pipeline and the fronts."""

from servicer.blas import prefer_openblas

# The choice of BLAS is fixed when mlx is first imported, and the tokenizer imports it too.
prefer_openblas()
