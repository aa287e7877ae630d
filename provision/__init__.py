"""Planning, renting and removing machines."""
