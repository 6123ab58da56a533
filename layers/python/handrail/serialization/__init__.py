"""Converts values to their stored form and back: the codec, contracts and masking."""
