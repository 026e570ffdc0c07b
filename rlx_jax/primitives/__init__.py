"""The kernel factory, and a module for each family of ops."""
