"""Records the progress of other frameworks' agents in the step that runs them."""
