"""Storage for experience that is learned from more than once."""
