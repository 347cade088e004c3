"""The routes of LoRAX, whose requests each name their adapter."""
