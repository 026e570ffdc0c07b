"""What the NNX and Linen drop-ins share."""
