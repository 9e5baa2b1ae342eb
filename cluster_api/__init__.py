"""What every Baton process shares: the protocol, configuration and prefix keys."""
