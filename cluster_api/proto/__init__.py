"""The protocol. `make proto` regenerates the stubs from the .proto files."""
