"""Functions of symmetric matrices, whose derivatives stay right at repeated eigenvalues."""
