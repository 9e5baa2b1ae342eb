"""The router's speed and memory, its conduct under overload, and the simulator's accuracy."""
