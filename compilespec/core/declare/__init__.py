"""What a settings class declares, and what follows from that alone: its plain data and its schema."""
