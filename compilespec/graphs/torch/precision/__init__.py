"""A program in 16 bits: `casting` makes it so, and `survey` finds what that would spoil."""
