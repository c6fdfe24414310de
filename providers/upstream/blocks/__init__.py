"""An engine's hashing of prefix-cache blocks, and the settings that decide it."""
