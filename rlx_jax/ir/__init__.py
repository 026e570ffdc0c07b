"""Kinds of operation, their capabilities, and which kind a jaxpr equation is."""
