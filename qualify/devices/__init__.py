"""Replays a bundle on devices that ssh can reach, and brings their results back.

Start at `fleet.py`, which runs one `session.py` for each device. That talks over a
`connection.py` with `agent.py`, which is sent to the device.
"""
