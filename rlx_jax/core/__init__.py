"""The machinery that every kernel shares: `Kernel`, its primitives, call sites and sharding."""
