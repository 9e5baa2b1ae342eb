"""What each HTTP API accepts, refuses or ignores, as functions of the JSON body."""
