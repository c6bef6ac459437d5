"""Saves a trainer's state, reads it back under any plan, and exports trained decoders."""
