"""The network that describes a panel by its connected regions."""
