"""Pure tensor functions and optimisers."""
