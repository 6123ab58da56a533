"""What every pattern is built from: flows, scopes, steps, chains and workflows."""
