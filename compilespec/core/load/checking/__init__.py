"""From plain data to typed values, and what is at fault if that fails."""
