"""What the generation service needs of vLLM: the engine, its inputs and its output parsers."""
