"""Reaching a machine: SSH, file sync, set-up and jobs."""
