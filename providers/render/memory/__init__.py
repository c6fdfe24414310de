"""What the stages use to resume a conversation where its last request left off."""
