"""The parts of the task `module`, which learns from example calls what a custom task would say."""
