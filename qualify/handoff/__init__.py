"""What the people who deploy a bundle need, without Python."""
