"""What the tests share: small models, oracles, and the backends that this machine has."""
