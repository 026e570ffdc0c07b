"""The ops of quantisation."""
