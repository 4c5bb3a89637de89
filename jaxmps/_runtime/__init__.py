"""From a plan of launches to an XLA custom call. Knows nothing of norms or losses."""
