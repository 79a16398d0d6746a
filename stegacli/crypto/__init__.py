"""Keys, authenticated encryption and keyed random streams, built on the cryptography package."""
