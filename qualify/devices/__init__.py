"""Replays a bundle on devices that ssh can reach, and brings their results back."""
