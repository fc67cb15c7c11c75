"""How good a policy is: in a simulator, or on held-out logs."""
