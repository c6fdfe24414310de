"""The `history` fast path: what a conversation's earlier requests held is not read again."""
