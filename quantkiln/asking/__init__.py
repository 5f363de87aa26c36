"""`quantkiln ask`: questions, a real engine's answers to them, and what is counted of those."""
