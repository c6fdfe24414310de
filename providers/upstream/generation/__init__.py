"""What only the generation service needs of vLLM."""
