"""The dispatch policy, descriptions of devices, and the choice of a lowering."""
