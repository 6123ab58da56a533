"""`Conversation`: a chat with agents and people that lasts for any number of turns."""
