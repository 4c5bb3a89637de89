"""The ten losses."""
