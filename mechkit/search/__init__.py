"""Pose search and refinement, for any mechanism."""
