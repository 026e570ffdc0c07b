"""Plain array functions that know nothing of primitives, policy or Flax."""
