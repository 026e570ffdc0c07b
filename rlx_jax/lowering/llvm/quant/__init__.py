"""Matmuls with packed weights. A lane is a column, so no sum ever crosses lanes."""
