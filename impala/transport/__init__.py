"""Whole chunks one way, the newest whole weights the other. No killed process can wedge either."""
