"""The control loop, through which every command rents, starts, follows, stops and deletes."""
