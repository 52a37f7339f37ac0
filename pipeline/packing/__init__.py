"""What is made from a published snapshot for training: packed rows and Megatron files."""
