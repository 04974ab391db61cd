"""What a user asks for. Each command has one function here, which takes its flags as keywords."""
