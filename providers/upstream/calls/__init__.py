"""The parts of vLLM's render call that come before and after the prompt is made."""
