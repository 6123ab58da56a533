"""`StateMachine`: an entity's life cycle, defined in YAML."""
